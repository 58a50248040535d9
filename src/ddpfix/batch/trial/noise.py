"""Replaces, for a trial, the model's elementwise noise by values that a whole batch and its chunks agree on.

Each sample gets one value for each draw, which depends on its place in the whole batch. So noise that gates
or reorders the samples still shows as a mismatch. A single number, such as a coin, is really drawn, so that
the trial takes the branch that the call will take.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ...reporting import Location, calling_line

DRAWS = frozenset(
    """
    bernoulli bernoulli_ exponential_ normal normal_ rand rand_like randint randn randn_like randperm
    uniform_
    """.split()
)
_STEP_BETWEEN_DRAWS = 0.6180339887  # irrational, so that a loop that draws until it succeeds ends
_STEP_BETWEEN_SAMPLES = 0.47  # near a half, so that two neighbours fall on both sides of most thresholds


class _WholeDraw(NamedTuple):
    """One draw of the run with the whole batch."""

    is_coin: bool
    batch_dim: int | None


class FixedNoise:
    """For one run. `samples` is its part of the batch, and `whole` the run that had all of it."""

    def __init__(self, samples: range, whole: "FixedNoise | None") -> None:
        self._samples, self._whole = samples, whole
        self._draws: dict[Location | None, list[_WholeDraw]] = defaultdict(list)  # by line
        self.count = 0

    def replace(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The draw's result, or None if it is a coin."""
        level = (self.count + 1) * _STEP_BETWEEN_DRAWS % 1
        noise = _filled(name, args, kwargs, level)
        draw = self._describe(noise)
        if draw.is_coin:
            return None
        self.count += 1
        dim, start = draw.batch_dim, self._samples.start
        if dim is None and name.startswith("bernoulli") and noise.dim():  # a mask has to show both its values
            dim, start = noise.dim() - 1, 0
        if dim is None or dim >= noise.dim() or name in ("normal", "randperm"):
            return noise
        start = start if noise.shape[dim] == len(self._samples) else 0
        levels = [(level + (start + each) * _STEP_BETWEEN_SAMPLES) % 1 for each in range(noise.shape[dim])]
        values = [_value(name, args, kwargs, each) for each in levels]
        shape = [-1 if each == dim else 1 for each in range(noise.dim())]
        noise.detach().copy_(torch.tensor(values, device=noise.device).view(shape))
        return noise

    def _describe(self, noise: torch.Tensor) -> _WholeDraw:
        line = calling_line()
        own, of_whole = self._draws[line], self._whole._draws.get(line, []) if self._whole else []
        if len(own) < len(of_whole):
            own.append(of_whole[len(own)])
        else:
            dims = (dim for dim, length in enumerate(noise.shape) if length == len(self._samples))
            own.append(_WholeDraw(noise.numel() == 1, next(dims, None)))
        return own[-1]


def _value(name: str, args: Any, kwargs: dict[str, Any], level: float) -> float:
    """What a draw gives for a level between 0 and 1."""
    if name.startswith("bernoulli"):
        return float(level > 0.25)  # mostly 1, since a dropped branch would hide what it computes
    if name == "randint":
        bounds = args if "size" in kwargs else args[:-1]
        low, high = [kwargs.get("low", 0), *bounds, *([kwargs["high"]] if "high" in kwargs else [])][-2:]
        return low + int(level * (high - low))
    return level


def _filled(name: str, args: Any, kwargs: dict[str, Any], level: float) -> torch.Tensor:
    """The draw's result, with one value throughout."""
    value = 1.0 if name.startswith("bernoulli") else _value(name, args, kwargs, level)
    options = {key: each for key, each in kwargs.items() if key in ("dtype", "device", "requires_grad")}
    if name.endswith("_"):
        return (args[0] if args else kwargs["tensor"].detach()).fill_(value)
    if name == "randperm":  # it moves every item, so that pairing the samples by it shows as a mismatch
        return torch.arange(args[0] if args else kwargs["n"], **options).roll(1)
    if name == "randint":
        return torch.full(kwargs["size"] if "size" in kwargs else args[-1], value, **options)
    if name in ("rand", "randn"):
        size = kwargs["size"] if "size" in kwargs else args if type(args[0]) is int else args[0]
        return torch.full(size, value, **options)
    if name != "normal":
        return torch.full_like(args[0], value, **options)
    given = {"mean": 0.0, "std": 1.0, **dict(zip(("mean", "std", "size"), args, strict=False)), **kwargs}
    shifted = given["mean"] + level * given["std"]
    return torch.full(given["size"], shifted, **options) if "size" in given else shifted.detach()
