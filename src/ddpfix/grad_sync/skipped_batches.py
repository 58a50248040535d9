"""Warns when the ranks skip different batches, and so average gradients of different steps."""

from collections.abc import Sequence

from ..epochs.record import Epoch, newest_open_epoch
from ..reporting import Finding, Rule, calling_line

SKIPPED_BATCHES = Rule(
    name="skipped-batches",
    what="The ranks skip different batches.",
    why="Backward passes pair up by their order, so a rank that skips one runs ahead, and its gradients are "
    "averaged with those of another step.",
    example="if not loss.isfinite(): continue",
    remedy="Let all ranks skip together: decide on ddpfix.mean(loss), not on each rank's own.",
    patched=False,
)


class SkippedBatches:
    """Counts the training forwards that no backward pass reached, and the batches of a sharded loader.

    One rank alone may do that for good reasons, to log samples say, and if it skips batches it runs out
    early, which is an error. So this waits until two ranks have each been ahead, on a minority of the steps.
    """

    def __init__(self) -> None:
        self._first_skips: dict[int, int] = {}  # the step, by rank
        self._uneven_steps = 0
        self._epoch: Epoch | None = None
        self._position = 0  # in that epoch, at the last exchange
        self._has_reported = False

    def batches_read(self) -> int:
        """Since the last step."""
        epoch = newest_open_epoch()
        if epoch is None or epoch.is_read_ahead:
            return 0
        return epoch.batches - (self._position if epoch is self._epoch else 0)

    def post_exchange(self) -> None:
        self._epoch = newest_open_epoch()
        self._position = 0 if self._epoch is None else self._epoch.batches

    def check(self, step: int, counts: Sequence[int], ranks: Sequence[int]) -> Finding | None:
        most = max(counts)
        if most != min(counts):
            self._uneven_steps += 1
            ahead = [rank for rank, count in zip(ranks, counts, strict=True) if count == most]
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
