"""Compares two runs of a script, which has an optimizer of its own choice."""

import math
from array import array
from collections.abc import Callable

from ..comparing import Comparer, Difference, differences
from ..fingerprints import Snapshot
from ..job import Record
from .running import ProcessLog

_SHARE_OF_MOVEMENT = 0.05
# Relative differences that no rounding explains: at the first step, where the weights are equal, and later.
_CLEAR_AT_FIRST, _CLEAR_LATER = 0.01, 0.25
_RANKS_TOLERANCE = 1e-5


class Names:
    """Calls each parameter what the reference's models call it."""

    def __init__(self, reference: ProcessLog) -> None:
        self._names: dict[str, str] = {}
        for key, name in (each for step in reference.steps for each in step.names.items()):
            self._names.setdefault(key, f"{name} ({key})" if name in self._names.values() else name)

    def of(self, snapshot: Snapshot) -> Snapshot:
        return {self._names.get(key, key): values for key, values in snapshot.items()}

    def record(self, log: ProcessLog, steps: int) -> Record:
        taken = log.steps[:steps]
        return Record(
            # A gradient of zeros in place of None matters only if the weights show it.
            gradients=[self.of(_with_zeros(step.gradients, step.weights)) for step in taken],
            weights=[self.of(step.weights) for step in taken],
            epsilon=max((step.forwards.epsilon for step in taken), default=0),
        )

    def start(self, log: ProcessLog) -> Record:
        """The weights before each parameter's first step, as a record of one step."""
        weights = {key: values for step in log.steps for key, values in step.start.items()}
        return Record(gradients=[{}], weights=[self.of(weights)])


def _with_zeros(gradients: Snapshot, weights: Snapshot) -> Snapshot:
    return {key: values or array("d", [0]) * len(weights[key] or ()) for key, values in gradients.items()}


def first_between(first: Record, others: list[Record]) -> Difference | None:
    """For values that are equal bit for bit where all is well. Gradients only explain unequal weights."""
    found = [each for each in differences(first, [first, *others]) if each.relative > _RANKS_TOLERANCE]
    value = next((each for each in found if each.what == "value"), None)
    return value and next(each for each in found if each.parameter == value.parameter)


class ScriptComparer(Comparer):
    """Needs no further run to see a clear difference, or to excuse what Adam makes of rounding errors.

    Adam takes a full step on a gradient that is zero but for rounding, such as that of a bias before batch
    norm.
    """

    def __init__(self, reference: Record, start: Snapshot, run_perturbed: Callable[[], Record]) -> None:
        super().__init__(reference, run_perturbed)
        self._has_rounded_zero: set[str] = set()
        self._movements = [
            math.hypot(*(math.dist(values, start[name] or values) for name, values in step.items() if values))
            for step in reference.weights
        ]

    def _is_rounded_zero(self, diff: Difference) -> bool:
        if diff.what == "value":
            is_small = diff.distance <= _SHARE_OF_MOVEMENT * self._movements[diff.step]
            return is_small or diff.parameter in self._has_rounded_zero
        if diff.distance > self.tolerance * diff.small_size:
            return False
        self._has_rounded_zero.add(diff.parameter)
        return True

    def _is_clear(self, diff: Difference) -> bool:
        clear = max(_CLEAR_LATER if diff.step else _CLEAR_AT_FIRST, 4 * self.tolerance)
        return diff.distance > clear * max(diff.size, diff.small_size)
