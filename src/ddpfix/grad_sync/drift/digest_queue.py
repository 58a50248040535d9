"""The digests of one model, from when they are taken until every rank's has arrived."""

from collections import deque
from collections.abc import Sequence

from ...comm.digest import Digest

SentDigest = tuple[int, int]  # the step at which it was taken, and its value


class DigestQueue:
    """GPUs deliver at different times, so the ranks may send the digests of one step at different steps."""

    def __init__(self) -> None:
        self._unsent: deque[tuple[int, Digest]] = deque()
        self._received: dict[int, list[int]] = {}  # by step

    def add(self, step: int, digest: Digest) -> None:
        self._unsent.append((step, digest))

    def has(self, step: int) -> bool:
        return any(taken_at == step for taken_at, _ in self._unsent)

    def pop_ready(self) -> SentDigest | None:
        """The oldest, if reading it does not wait for the GPU."""
        if not self._unsent or not self._unsent[0][1].is_ready():
            return None
        step, digest = self._unsent.popleft()
        return step, digest.value()

    def receive(self, by_rank: Sequence[SentDigest | None]) -> dict[int, bool]:
        """For each step whose digests are now complete, whether they are equal."""
        are_equal = {}
        for step, value in filter(None, by_rank):
            values = self._received.setdefault(step, [])
            values.append(value)
            if len(values) == len(by_rank):
                are_equal[step] = len(set(self._received.pop(step))) == 1
        return are_equal
