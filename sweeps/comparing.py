"""How far weights are from the reference, measured against how far training moved them."""

import numpy as np

from .training import Weights

_OF_OWN_MOVE = 5e-3
_OF_LARGEST_MOVE = 1e-4  # a gradient that is zero in exact arithmetic is all rounding
_OF_VALUE = 4 * float(np.finfo(np.float32).eps)


def differing(actual: Weights, reference: Weights, start: Weights) -> list[str]:
    """The parameters that are not right, the worst first."""
    if actual.keys() != reference.keys():
        return sorted(actual.keys() ^ reference.keys())
    moves = {name: _largest(value - start[name]) for name, value in reference.items()}
    floor = _OF_LARGEST_MOVE * max(moves.values())
    excess = {
        name: _largest(actual[name] - value)
        / (_OF_OWN_MOVE * moves[name] + _OF_VALUE * _largest(value) + floor)
        for name, value in reference.items()
    }
    return sorted((name for name in excess if not excess[name] <= 1), key=excess.__getitem__, reverse=True)


def distance(first: Weights, second: Weights) -> float:
    return sum(float(np.square(value - second[name]).sum()) for name, value in first.items()) ** 0.5


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))
