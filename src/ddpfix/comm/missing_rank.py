"""Finds out which rank is missing, and where. A failed collective does not say, but the store answers."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch.distributed as dist

from ..reporting.locations import position_of_thread, script_thread
from ..reporting.wording import ranks_phrase

_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_LOOK_SECONDS = 0.5  # two looks fit in the grace period
_POSITIONS_PER_TIMEOUT = 8
_FIRST_POSITION = 3  # a rank with no message says where it is after this many eighths of the timeout
_REMEDIES = """\
If it crashed, its own error is in its log. Otherwise the usual causes are:
  - It ran out of batches early. Give every rank as many with `loader = ddpfix.shard(loader)`, or put the \
loop inside `with model.join():`.
  - It skipped a bad batch. Every rank has to call backward: use `(model(good_batch).sum() * 0).backward()` \
in place of `continue`, or let all ranks skip together.
  - It alone did not call ddpfix.prepare, or it is busy for longer than the timeout of init_process_group."""
_IN_COLLECTIVE = "waits in a different collective"
SAME_ORDER = (
    "Every rank has to make the same calls in the same order, so move this one out of any branch that some "
    "ranks skip."
)


def missing_rank_message(
    missing: list[int], rank: int, where: str, start: float, positions: Mapping[int, str] | None = None
) -> str:
    """All ranks are global ones. `start` is when `rank` began to wait."""
    who = ranks_phrase(missing) if missing else "a rank"
    seen = [f"Rank {other} {position}." for other, position in list((positions or {}).items())[:2]]
    is_in_collective = any(position.startswith(_IN_COLLECTIVE) for position in (positions or {}).values())
    return " ".join(
        [
            f"ddpfix: {who} did not reach {where}, where rank {rank} has waited "
            f"{time.monotonic() - start:.0f} s.",
            *seen,
            SAME_ORDER if is_in_collective else _REMEDIES,
        ]
    )


class MissingRankDetector:
    """A rank that waits for long sets a key in the store, so the ranks without one are the missing ones.

    A missing rank says where it is, once it has sent no message for a large part of the timeout. A thread
    does both, since the rank itself may be blocked. A healthy step never uses the store.

    A `tag` names one collective, and is the same on all ranks. `ranks` are the group's global ranks, and
    `rank` is this process's index among them.
    """

    def __init__(
        self,
        store: "dist.Store",
        rank: int,
        ranks: list[int],
        timeout: Callable[[], timedelta],
        next_tag: Callable[[], str],
    ) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, ranks, timeout
        self.waiting_at: str | None = None  # the tag of the collective that this rank is in, or that failed
        self._is_closed = threading.Event()
        self._thread = threading.Thread(
            target=self._publish,
            args=(script_thread(), next_tag),
            name="ddpfix-position",
            daemon=True,
        )
        self._thread.start()
        atexit.register(self.close)  # Python aborts if it has to end a thread that is inside the store

    def close(self) -> None:
        atexit.unregister(self.close)
        self._is_closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_GRACE_SECONDS)

    def all_gather(self, tag: str, answer: str, where: str) -> list[str]:
        """Every rank's answer, through the store alone, for use before the ranks are connected."""
        start = time.monotonic()
        keys = [_key(tag, rank) for rank in range(len(self._ranks))]
        try:
            self._store.set(keys[self._rank], answer)
            self._store.wait(keys, self._timeout())
            return [bytes(value).decode() for value in self._store.multi_get(keys)]
        except RuntimeError as error:
            raise RuntimeError(self.explain(tag, start, where)) from error

    def explain(self, tag: str, start: float, where: str) -> str:
        """The error message for a collective that failed. `start` is when this rank began to wait."""
        missing, positions = self._missing(tag, start + _GRACE_SECONDS), {}
        with contextlib.suppress(RuntimeError):
            for rank in missing:
                if self._store.check([_key("position", rank)]):
                    its_tag, _, position = self._store.get(_key("position", rank)).decode().partition(" ")
                    if its_tag == tag:
                        positions[self._ranks[rank]] = position
        ranks = [self._ranks[rank] for rank in missing]
        return missing_rank_message(ranks, self._ranks[self._rank], where, start, positions)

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

    def _publish(self, thread: int, next_tag: Callable[[], str]) -> None:
        """Looks at the rank every so often, until the store's host has gone or `close` is called."""
        with contextlib.suppress(RuntimeError):
            while not self._is_closed.is_set():
                self._publish_while_unchanged(thread, next_tag)

    def _publish_while_unchanged(self, thread: int, next_tag: Callable[[], str]) -> None:
        waiting_at, tag, start = self.waiting_at, next_tag(), time.monotonic()
        interval = self._timeout().total_seconds() / _POSITIONS_PER_TIMEOUT
        has_key, next_position = False, _FIRST_POSITION
        while not self._is_closed.wait(min(interval, _LOOK_SECONDS)):
            if (waiting_at, tag) != (self.waiting_at, next_tag()):
                if waiting_at is not None and has_key:
                    self._store.delete_key(_key(waiting_at, self._rank))
                return
            is_due = time.monotonic() - start >= next_position * interval
            if waiting_at is not None and not has_key:
                self._store.set(_key(waiting_at, self._rank), "here")
                has_key = True
            elif waiting_at is None and is_due and next_position < 2 * _POSITIONS_PER_TIMEOUT:
                line, collective = position_of_thread(thread)
                position = f"{_IN_COLLECTIVE}, {collective}, at {line}" if collective else f"is at {line}"
                self._store.set(_key("position", self._rank), f"{tag} {position}")
                next_position += 1


def _key(tag: str, rank: int) -> str:
    return f"at/{tag}/{rank}"
