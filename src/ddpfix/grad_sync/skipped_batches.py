"""Warns when the ranks skip different batches, and so average gradients of different steps."""

from collections.abc import Sequence
from typing import NamedTuple

from ..epochs.record import Epoch, newest_open_epoch
from ..reporting import Finding, Rule, calling_line

SKIPPED_BATCHES = Rule(
    name="skipped-batches",
    what="The ranks skip different batches.",
    why="Each rank's nth backward pass is averaged with the other ranks' nth. After a rank skips a batch, "
    "its gradients are averaged with those of another step.",
    example="if not loss.isfinite(): continue",
    remedy="Let all ranks skip together: decide on ddpfix.mean(loss), not on each rank's own.",
    patched=False,
)


class BatchCounts(NamedTuple):
    """Of one rank, since the last exchange."""

    read: int  # from a sharded loader
    unused: int  # training forwards that raised, or that no backward pass reached
    forwards_per_pass: int


class SkippedBatches:
    """Counts the batches of a sharded loader, or without one, the forwards that no backward pass reached.

    One rank alone may have those for good reasons, to log samples say, and if it skips batches it runs out
    early, which is an error. So this waits until two ranks have each been ahead, on a minority of the steps.
    """

    def __init__(self) -> None:
        self._first_skips: dict[int, int] = {}  # the step, by rank
        self._uneven_steps = 0
        self._has_reported = False
        self._begun = self._returned = self._passes = 0  # forwards and backward passes in this step
        self._epoch: Epoch | None = None
        self._position = 0  # in that epoch, at the last exchange

    def pre_forward(self) -> None:
        self._begun += 1

    def post_forward(self) -> None:
        self._returned += 1

    def pre_backward(self) -> None:
        self._passes += 1

    def counts(self, unused_forwards: int) -> tuple[int, ...]:
        """The fields of `BatchCounts`. A plain tuple, since a pickle would spell out the class's name."""
        epoch, read = newest_open_epoch(), 0
        if epoch is not None and not epoch.is_read_ahead:
            read = epoch.batches - (self._position if epoch is self._epoch else 0)
        return read, unused_forwards + self._begun - self._returned, self._begun // max(self._passes, 1)

    def post_exchange(self) -> None:
        self._begun = self._returned = self._passes = 0
        self._epoch = newest_open_epoch()
        self._position = 0 if self._epoch is None else self._epoch.batches

    def check(self, step: int, counts: Sequence[tuple[int, ...]], ranks: Sequence[int]) -> Finding | None:
        if len(set(counts)) > 1 and (ahead := _ranks_ahead(list(map(BatchCounts._make, counts)), ranks)):
            self._uneven_steps += 1
            if self._first_skips.keys().isdisjoint(ahead):
                self._first_skips[ahead[0]] = step
        if self._has_reported or len(self._first_skips) < 2 or 2 * self._uneven_steps > step:
            return None
        self._has_reported = True
        (one, first), (other, second), *_ = self._first_skips.items()
        problem = (
            f"Rank {one} skipped a batch before step {first}, and rank {other} skipped another before step "
            f"{second}. {SKIPPED_BATCHES.why}"
        )
        action = "the ranks hold the same weights, but not those of one device."
        return SKIPPED_BATCHES.finding("", calling_line(), problem=problem, action=action)


def _ranks_ahead(counts: Sequence[BatchCounts], ranks: Sequence[int]) -> list[int]:
    pairs = zip(ranks, counts, strict=True)
    if fewest := min(each.read for each in counts):
        return [rank for rank, each in pairs if each.read > fewest]
    # A skipped batch costs as many forwards as a batch has. Fewer are the extra turns of a decoding loop.
    last = min(counts, key=lambda each: each.unused)
    return [rank for rank, each in pairs if each.unused - last.unused >= max(last.forwards_per_pass, 1)]
