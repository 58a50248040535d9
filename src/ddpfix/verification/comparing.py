"""Is a run the same as the reference, but for rounding?

Gradients are compared as well as weights, each against its own size. A few steps move weights so little
that they alone would hide a wrong gradient.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .fingerprints import Fingerprint, norm
from .job import Record
from .verdict import Engine, Library, Outcome, Run

_TOLERANCE = 2e-4
_EPSILONS_ALLOWED = 4
# Multiples of what a nudge to the starting weights changes on one device.
_SPREADS_ALLOWED = 2
_RESIDUES_ALLOWED = 10
# A tensor under this share of the whole may be zero in theory, as the gradient of attention's key bias is.
_SMALL_SHARE = 0.01

# A reference and a run that both began each step from the same weights. None if either failed.
Anchored = tuple[Record, list[Record]] | None


class _Gap(NamedTuple):
    step: int
    what: str
    parameter: str
    rank: int | None
    distance: float
    size: float  # the reference's
    small_size: float
    remark: str

    @property
    def share(self) -> float:
        return self.distance / self.size if self.size else math.inf

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return f"the {self.what} of {self.parameter}{rank} {self.remark or f'differs by {self.share:.2%}'}"


class Judge:
    def __init__(self, reference: Record, run_nudged: Callable[[], Record]) -> None:
        self._reference, self._run_nudged = reference, run_nudged
        self._tolerance = max(_TOLERANCE, _EPSILONS_ALLOWED * reference.epsilon)
        self._is_coarse = self._tolerance > _TOLERANCE
        self.notes: list[str] = []
        if self._is_coarse:
            self.notes.append(
                f"In this precision, a difference under {self._tolerance:.1%} counts as rounding."
            )

    def judge(
        self, library: Library, engine: Engine, records: list[Record], run_anchored: Callable[[], Anchored]
    ) -> Run:
        def ended(outcome: Outcome, gap: _Gap, reason: str = "") -> Run:
            return Run(library, engine, outcome, gap.step, gap.parameter, f"{gap}{reason}")

        gaps = self._beyond_tolerance(self._reference, records)
        if not gaps:
            return Run(library, engine, "same")
        if self._reference.draws_noise and engine == "DataParallel":
            return ended(
                "inconclusive", gaps[0], ", but forward draws random numbers that cannot be repeated"
            )
        reach = self._reach_of_rounding()
        if beyond := [gap for gap in gaps if gap.share > reach or gap.share == math.inf]:
            return ended("different", next(gap for gap in gaps if gap.step == beyond[0].step))
        # Rounding may have built up, or hide a small fault. With equal weights at every step it cannot.
        if (anchored := run_anchored()) and not (gaps := self._beyond_tolerance(*anchored)):
            return Run(library, engine, "same")
        return ended("inconclusive", gaps[0], ", but two runs on one device can differ as much")

    def _beyond_tolerance(self, reference: Record, records: list[Record]) -> list[_Gap]:
        gaps = _gaps(reference, records)
        return [gap for gap in gaps if gap.share > self._tolerance and not self._is_residue(gap)]

    @functools.cached_property
    def _nudged(self) -> dict[tuple[str, str], list[_Gap]]:
        gaps: dict[tuple[str, str], list[_Gap]] = {}
        for gap in _gaps(self._reference, [self._run_nudged()]):
            gaps.setdefault((gap.what, gap.parameter), []).append(gap)
        return gaps

    def _is_residue(self, gap: _Gap) -> bool:
        """Whether the tensor is tiny and varies as much on one device. One that is only tiny still counts."""
        if gap.distance > self._tolerance * gap.small_size:
            return False
        if self._is_coarse:  # the nudge is lost in the last bit
            return True
        own = self._nudged.get((gap.what, gap.parameter), ())
        return any(gap.distance <= _RESIDUES_ALLOWED * nudged.distance for nudged in own)

    def _reach_of_rounding(self) -> float:
        """A last bit can flip a ReLU or a maximum, and change a gradient by far more than a last bit."""
        gaps = [gap for own in self._nudged.values() for gap in own if gap.small_size]
        return _SPREADS_ALLOWED * max(
            (gap.distance / max(gap.size, gap.small_size) for gap in gaps), default=0
        )


def _gaps(reference: Record, records: list[Record]) -> Iterator[_Gap]:
    """Every difference, by step, then parameter, then rank."""
    for step in range(len(reference.weights)):
        for what, expected, actual in (
            ("gradient", reference.gradients[step], [record.gradients[step] for record in records]),
            ("value", reference.weights[step], [record.weights[step] for record in records]),
        ):
            small_size = _SMALL_SHARE * norm(expected)
            for name in dict.fromkeys([*expected, *(name for snapshot in actual for name in snapshot)]):
                for rank, snapshot in enumerate(actual):
                    if expected.get(name) != snapshot.get(name):
                        distance, size, remark = _measure(expected.get(name), snapshot.get(name))
                        named_rank = rank if len(records) > 1 else None
                        yield _Gap(step, what, name, named_rank, distance, size, small_size, remark)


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
