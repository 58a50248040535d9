"""Finds out which rank is missing. A failed collective does not say, but the group's store still answers."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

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
    """A rank that waits for long sets a key in the store, so the ranks without one are the missing ones.

    A `tag` names one collective, and is the same on all ranks. `ranks` are the group's global ranks, and
    `rank` is this process's index among them.
    """

    def __init__(self, store: "dist.Store", rank: int, ranks: list[int], timeout: timedelta) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, ranks, timeout

    def all_gather(self, tag: str, answer: str, where: str) -> list[str]:
        """Every rank's answer, through the store alone, for use before the ranks are connected."""
        start = time.monotonic()
        keys = [_key(tag, rank) for rank in range(len(self._ranks))]
        try:
            self._store.set(keys[self._rank], answer or "here")
            self._store.wait(keys, self._timeout)
            return [bytes(value).decode() for value in self._store.multi_get(keys)]
        except RuntimeError as error:
            raise RuntimeError(self.explain(tag, start, where)) from error

    @contextlib.contextmanager
    def waiting_at(self, tag: str) -> Iterator[None]:
        """Set this rank's key while it waits. If the wait fails the key stays, for the others to read."""
        key = _key(tag, self._rank)
        with contextlib.suppress(RuntimeError):  # the store's host may have finished and gone
            self._store.set(key, "here")
        yield
        with contextlib.suppress(RuntimeError):
            self._store.delete_key(key)

    def explain(self, tag: str, start: float, where: str) -> str:
        """The error message for a collective that failed. `start` is when this rank began to wait."""
        missing = self._missing(tag, start + _GRACE_SECONDS)
        who = ranks_phrase([self._ranks[rank] for rank in missing]) if missing else "a rank"
        return (
            f"ddpfix: {who} did not reach {where}, where rank {self._ranks[self._rank]} has waited "
            f"{time.monotonic() - start:.0f} s. {_REMEDIES}"
        )

    def _missing(self, tag: str, deadline: float) -> list[int]:
        others = [rank for rank in range(len(self._ranks)) if rank != self._rank]
        # If the store does not answer, the process that hosts it has gone, and that is usually rank 0.
        missing = [0] if self._rank and self._ranks[0] == 0 else others
        with contextlib.suppress(RuntimeError):
            self._store.set(_key(tag, self._rank), "here")
            while True:
                missing = [rank for rank in others if not self._store.check([_key(tag, rank)])]
                if len(others) == 1 or time.monotonic() >= deadline:
                    break
                time.sleep(_POLL_SECONDS)
        return missing


def _key(tag: str, rank: int) -> str:
    return f"at/{tag}/{rank}"
