"""Finds out which rank is missing. A failed collective does not say, but the group's store still answers."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ..reporting.wording import ranks_phrase

_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_REMEDIES = """\
If it crashed, its own error is in its log. Otherwise the usual causes are:
  - It ran out of batches early. Give every rank as many with `loader = ddpfix.shard(loader)`, or put the \
loop inside `with model.join():`.
  - It skipped a bad batch. Every rank has to call backward: use `(model(good_batch).sum() * 0).backward()` \
in place of `continue`, or let all ranks skip together.
  - It alone did not call ddpfix.prepare, or it is busy for longer than the timeout of init_process_group."""


class MissingRankDetector:
    def __init__(self, store: Any, rank: int, ranks: list[int], timeout: timedelta) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, ranks, timeout

    def poll(self, meeting: str, answer: str, occasion: str) -> list[str]:
        """Every rank's answer, through the store alone."""
        arrival = time.monotonic()
        keys = [_key(meeting, rank) for rank in range(len(self._ranks))]
        try:
            self._store.set(keys[self._rank], answer or "here")
            self._store.wait(keys, self._timeout)
            return [bytes(value).decode() for value in self._store.multi_get(keys)]
        except RuntimeError as error:
            raise RuntimeError(self.explain(meeting, arrival, occasion)) from error

    @contextlib.contextmanager
    def waiting_at(self, meeting: str) -> Iterator[None]:
        """Leave word for the others while this rank waits. It stays if the wait fails."""
        key = _key(meeting, self._rank)
        with contextlib.suppress(RuntimeError):  # the store's host may have finished and gone
            self._store.set(key, "here")
        yield
        with contextlib.suppress(RuntimeError):
            self._store.delete_key(key)

    def explain(self, meeting: str, arrival: float, occasion: str) -> str:
        missing = self._missing(meeting, arrival + _GRACE_SECONDS)
        who = ranks_phrase([self._ranks[rank] for rank in missing]) if missing else "a rank"
        return (
            f"ddpfix: {who} did not reach {occasion}, where rank {self._ranks[self._rank]} has waited "
            f"{time.monotonic() - arrival:.0f} s. {_REMEDIES}"
        )

    def _missing(self, meeting: str, deadline: float) -> list[int]:
        others = [rank for rank in range(len(self._ranks)) if rank != self._rank]
        missing = [0] if self._rank and self._ranks[0] == 0 else others  # a store that is gone was rank 0's
        with contextlib.suppress(RuntimeError):
            self._store.set(_key(meeting, self._rank), "here")
            while True:
                missing = [rank for rank in others if not self._store.check([_key(meeting, rank)])]
                if len(others) == 1 or time.monotonic() >= deadline:
                    break
                time.sleep(_POLL_SECONDS)
        return missing


def _key(meeting: str, rank: int) -> str:
    return f"at/{meeting}/{rank}"
