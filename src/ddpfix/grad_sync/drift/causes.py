"""Where in a step the weights parted, from what each rank recorded."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ...comm.digest import Digest, difference
from ...reporting import Location

_MAX_RECORDS = 64


class DriftCause(NamedTuple):
    """For the finding: a sentence, and what to do about it."""

    where: str
    remedy: str
    line: Location | None = None


FORWARD = DriftCause(
    "They parted in forward, which writes weights from each rank's own batch.",
    "Average what forward writes, with ddpfix.mean(update), or make the write after optimizer.step().",
)
MAX_NORM = DriftCause(
    "They parted in forward, where an embedding with max_norm rescales only the rows of this rank's batch.",
    "Leave max_norm out, and call embedding.weight.data.renorm_(2, 0, max_norm) after optimizer.step().",
)
BACKWARD = DriftCause(
    "They parted in backward, where a hook updates weights before their gradients are exchanged.",
    "Step after backward() returns, or use torch.distributed.optim._apply_optimizer_in_backward.",
)
BETWEEN_STEPS = DriftCause(
    "They parted between backward and the next forward, where the script writes weights.",
    "Write the same values on every rank: pass whatever comes from the batch or from noise through "
    "ddpfix.mean.",
)


def parted_once(last_equal: int) -> DriftCause:
    """Where a watched step showed no cause."""
    return DriftCause(
        f"They parted once, after step {last_equal}: forward and backward write no weights, and the "
        "optimizers' step counts and learning rates agree.",
        "Load checkpoints, edit weights and reset optimizers on all ranks alike.",
    )


class OptimizerStep(NamedTuple):
    """One call of `step`. It is recorded on every step, so it holds only what the host knows."""

    step: int
    optimizer: str
    line: Location | None
    rates: tuple[float, ...]
    reads_loss: bool


class _Change(NamedTuple):
    """What one part of one step did to the digest of the weights."""

    before: int
    amount: int
    gradients: int  # their digest, for an optimizer's step


class RankHistory(NamedTuple):
    """One rank's history, as it is sent."""

    optimizer_steps: list[OptimizerStep]
    changes: dict[tuple[int, DriftCause | str], _Change]  # by step and part of the step, in order
    after_last_step: int | None  # the digest, if an optimizer has stepped since the last exchange


class History:
    """One model's last optimizer steps, and on a few steps, digests from the end of each part of a step."""

    def __init__(self) -> None:
        self.optimizer_steps: deque[OptimizerStep] = deque(maxlen=_MAX_RECORDS)
        self._marks: deque[tuple[int, DriftCause | str, Digest, Digest | None]] = deque(maxlen=_MAX_RECORDS)

    def mark(
        self,
        step: int,
        part: DriftCause | str,
        weights: Sequence[list[torch.Tensor]],
        gradients: Digest | None = None,
    ) -> None:
        """`part` has just ended. A string names an optimizer."""
        if not self._marks or self._marks[-1][:2] != (step, part):
            self._marks.append((step, part, Digest(weights), gradients))

    def forget_marks(self, before: float = math.inf) -> None:
        while self._marks and self._marks[0][0] < before:
            self._marks.popleft()

    def record(self, since: int, now: int) -> RankHistory:
        """Both are steps. It waits for the GPU."""
        changes: dict[tuple[int, DriftCause | str], _Change] = {}
        for (_, _, before, _), (step, part, after, gradients) in pairwise(self._marks):
            earlier = changes.get(
                (step, part), _Change(before.value(), 0, gradients.value() if gradients else 0)
            )
            amount = earlier.amount + difference(after.value(), before.value())
            changes[step, part] = earlier._replace(amount=amount)
        # A step that reads the loss spans several backward passes, so it may have begun earlier.
        steps = [each for each in self.optimizer_steps if each.step > since or each.reads_loss]
        stepped = [digest for step, part, digest, _ in self._marks if step == now and isinstance(part, str)]
        return RankHistory(steps, changes, stepped[-1].value() if stepped else None)


def agreed_after_last_step(histories: Iterable[RankHistory]) -> bool:
    digests = {each.after_last_step for each in histories}
    return len(digests) == 1 and None not in digests


def find_cause(by_rank: Mapping[int, RankHistory]) -> DriftCause | None:
    (first_rank, first), *others = by_rank.items()
    for rank, other in others:
        cause = _different_steps(first.optimizer_steps, other.optimizer_steps, first_rank, rank)
        if cause := cause or _different_changes(first, other):
            return cause
    return None


def _different_steps(
    ours: list[OptimizerStep], theirs: list[OptimizerStep], rank: int, other: int
) -> DriftCause | None:
    our_counts, their_counts = (Counter(each[:2] for each in steps) for steps in (ours, theirs))
    for each in sorted(ours + theirs, key=lambda each: each.step):
        name, counts = each.optimizer, (our_counts[each[:2]], their_counts[each[:2]])
        if counts[0] != counts[1]:
            return DriftCause(
                f"They parted in the step of the optimizer {name}, whose step count differs: after step "
                f"{each.step - 1} it ran {counts[0]} time(s) on rank {rank} and {counts[1]} on rank {other}.",
                "Let all ranks step or skip together: decide on ddpfix.mean(loss), not on each rank's own.",
                each.line,
            )
    for one, another in zip(ours, theirs, strict=True):
        if one.optimizer == another.optimizer and one.rates != another.rates:
            return DriftCause(
                f"They parted in the step of the optimizer {one.optimizer}, whose learning rate is "
                f"{list(one.rates)} on rank {rank} and {list(another.rates)} on rank {other}.",
                "Step the scheduler on all ranks, on one number: scheduler.step(ddpfix.mean(metric)).",
                one.line,
            )
    return next(
        (
            DriftCause(
                f"They parted in the step of the optimizer {each.optimizer}, which reads the loss that its "
                "closure returns, and that is each rank's own.",
                "End the closure with `return ddpfix.mean(loss)`.",
                each.line,
            )
            for each in ours
            if each.reads_loss
        ),
        None,
    )


def _different_changes(ours: RankHistory, theirs: RankHistory) -> DriftCause | None:
    for (step, part), one in ours.changes.items():
        other = theirs.changes.get((step, part), one)
        if one.amount == other.amount:
            continue
        if isinstance(part, DriftCause):
            return part
        line = next((each.line for each in ours.optimizer_steps if each.optimizer == part), None)
        if one.gradients != other.gradients:
            return DriftCause(
                f"They parted in the step of the optimizer {part}: the script changed the gradients after "
                "backward, and not alike on all ranks.",
                "Pass what you add to the gradients, or scale them by, through ddpfix.mean.",
                line,
            )
        if one.before == other.before:  # any step changes unequal weights unequally
            return DriftCause(
                f"They parted in the step of the optimizer {part}, though its gradients and learning rate "
                "agree. So its state or settings differ, or it draws random numbers.",
                "Build the optimizer and load its state on every rank alike.",
                line,
            )
    return None
