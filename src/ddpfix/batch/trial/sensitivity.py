"""Measures how far rounding alone moves a model's results.

A deep model amplifies rounding, in half precision often past the dtype's tolerance. So before a trial blames
the split for a difference, it runs the whole batch again with weights that differ in their last digit.
"""

from collections.abc import Callable, Iterable

import torch

from ..closeness import TOLERANCES

_DTYPES = {tolerance: dtype for dtype, tolerance in TOLERANCES.items()}
_LOOSEST = 0.2  # a match within more than this would be no evidence
_MAX_DOUBLINGS = 7


def perturb(weights: Iterable[torch.Tensor], tolerance: float) -> None:
    """Change a quarter of each weight's elements by about one rounding of the dtype with this tolerance."""
    dtype = _DTYPES[tolerance]
    # Half precision is summed in float32 and rounded once. The others are rounded at each term.
    error = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 8)
    for weight in weights:
        if weight.is_floating_point() and weight.element_size() > 1 and weight.dim():
            longest = weight.shape.index(max(weight.shape))
            weight.detach().transpose(0, longest)[::4].mul_(1 + error)


def tolerance_for_rounding(agrees_within: Callable[[float], bool], tolerance: float) -> float:
    """Twice what the perturbed run needs, since one run is a rough measure. `tolerance` if none will do."""
    doubled = (tolerance / 2 * 2**count for count in range(_MAX_DOUBLINGS + 1))
    needed = next((each for each in doubled if each <= _LOOSEST and agrees_within(each)), tolerance / 2)
    return min(2 * needed, _LOOSEST)
