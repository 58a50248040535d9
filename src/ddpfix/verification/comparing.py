"""Is a run the same as the reference, but for rounding?

Gradients are compared as well as weights, each against its own size. A few steps move weights so little
that they alone would hide a wrong gradient.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from .fingerprints import Fingerprint, norm
from .job import Record

_TOLERANCE = 2e-4
_EPSILONS_ALLOWED = 4
# Multiples of the difference that perturbing the starting weights makes on one device.
_ROUNDING_FACTOR = 2
_ROUNDED_ZERO_FACTOR = 10
# A tensor under this fraction of the whole may be zero in theory, as the gradient of attention's key bias is.
_SMALL_FRACTION = 0.01

# A reference and a run that both began each step from the same weights. None if either failed.
Resynced = tuple[Record, list[Record]] | None


class Difference(NamedTuple):
    """How far one parameter's gradient or value is from the reference's, on one rank at one step."""

    step: int
    what: str  # "gradient" or "value"
    parameter: str
    rank: int | None
    distance: float
    size: float  # the norm of the reference's tensor
    small_size: float  # a norm under which the tensor may be zero but for rounding
    remark: str  # what to print in place of a percentage

    @property
    def relative(self) -> float:
        return self.distance / self.size if self.size else math.inf

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return f"the {self.what} of {self.parameter}{rank} {self.remark or f'differs by {self.relative:.2%}'}"


class RunComparison(NamedTuple):
    """How a run compares with the reference."""

    outcome: Literal["same", "different", "inconclusive"]
    difference: Difference | None = None  # the first
    reason: str = ""  # why that is inconclusive, to follow it in a sentence


class Comparer:
    """Compares runs with one reference.

    A run is "different" only if it differs by more than a slightly perturbed one-device run does, and "same"
    only within the tolerance. Anything between is "inconclusive". The perturbed run is made at most once.
    """

    def __init__(self, reference: Record, run_perturbed: Callable[[], Record]) -> None:
        self._reference, self._run_perturbed = reference, run_perturbed
        self.tolerance = max(_TOLERANCE, _EPSILONS_ALLOWED * reference.epsilon)
        self._is_low_precision = self.tolerance > _TOLERANCE
        self.notes: list[str] = []
        if self._is_low_precision:
            self.notes.append(
                f"In this precision, a difference under {self.tolerance:.1%} counts as rounding."
            )

    def compare(
        self, records: list[Record], run_resynced: Callable[[], Resynced], *, is_noisy: bool = False
    ) -> RunComparison:
        diffs = self._beyond_tolerance(self._reference, records)
        if not diffs:
            return RunComparison("same")
        if is_noisy:
            return RunComparison(
                "inconclusive", diffs[0], ", but forward draws random numbers that cannot be repeated"
            )
        if any(self._is_clear(diff) for diff in diffs if diff.step == diffs[0].step):
            return RunComparison("different", diffs[0])
        bound = self._rounding_bound()
        if beyond := [diff for diff in diffs if diff.relative > bound or diff.relative == math.inf]:
            return RunComparison("different", next(diff for diff in diffs if diff.step == beyond[0].step))
        # The difference is accumulated rounding, or a small fault. To tell which, run again and reset the
        # weights to the reference's after each step, so that rounding cannot accumulate.
        if (resynced := run_resynced()) and not (diffs := self._beyond_tolerance(*resynced)):
            return RunComparison("same")
        return RunComparison("inconclusive", diffs[0], ", but two runs on one device can differ as much")

    def _is_clear(self, diff: Difference) -> bool:
        """Whether a difference at the first step that has any needs no perturbed run to be believed."""
        return diff.distance == math.inf

    def _beyond_tolerance(self, reference: Record, records: list[Record]) -> list[Difference]:
        diffs = differences(reference, records)
        return [diff for diff in diffs if diff.relative > self.tolerance and not self._is_rounded_zero(diff)]

    @functools.cached_property
    def _perturbed(self) -> dict[tuple[str, str], list[Difference]]:
        diffs: dict[tuple[str, str], list[Difference]] = {}
        for diff in differences(self._reference, [self._run_perturbed()]):
            diffs.setdefault((diff.what, diff.parameter), []).append(diff)
        return diffs

    def _is_rounded_zero(self, diff: Difference) -> bool:
        """Whether the difference is tiny beside the other tensors, and like rounding on one device."""
        if diff.distance > self.tolerance * diff.small_size:
            return False
        if self._is_low_precision:  # the perturbation is smaller than one rounding step
            return True
        own = self._perturbed.get((diff.what, diff.parameter), ())
        return any(diff.distance <= _ROUNDED_ZERO_FACTOR * perturbed.distance for perturbed in own)

    def _rounding_bound(self) -> float:
        """The largest relative difference that rounding can explain.

        It is measured, since one rounding error can flip a ReLU or a maximum and so change a gradient a lot.
        """
        diffs = [diff for own in self._perturbed.values() for diff in own if diff.small_size]
        return _ROUNDING_FACTOR * max(
            (diff.distance / max(diff.size, diff.small_size) for diff in diffs), default=0
        )


def differences(reference: Record, records: list[Record]) -> Iterator[Difference]:
    """Every difference, by step, then parameter, then rank."""
    for step in range(len(reference.weights)):
        for what, expected, actual in (
            ("gradient", reference.gradients[step], [record.gradients[step] for record in records]),
            ("value", reference.weights[step], [record.weights[step] for record in records]),
        ):
            small_size = _SMALL_FRACTION * norm(expected)
            for name in dict.fromkeys([*expected, *(name for snapshot in actual for name in snapshot)]):
                for rank, snapshot in enumerate(actual):
                    if expected.get(name) != snapshot.get(name):
                        distance, size, remark = _measure(expected.get(name), snapshot.get(name))
                        named_rank = rank if len(records) > 1 else None
                        yield Difference(step, what, name, named_rank, distance, size, small_size, remark)


def _measure(expected: Fingerprint | None, actual: Fingerprint | None) -> tuple[float, float, str]:
    """The distance, the expected size, and what to say where their ratio means nothing."""
    if expected is None:
        return math.inf, 0.0, "is set, and on one device it is None"
    if actual is None:
        return math.inf, 0.0, "is None"
    if len(expected) != len(actual):
        return math.inf, 0.0, "has another shape"
    distance, size = math.dist(expected, actual), math.hypot(*expected)
    if not math.isfinite(distance):
        return math.inf, 0.0, "is not finite"
    return distance, size, "" if size else "is not zero"
