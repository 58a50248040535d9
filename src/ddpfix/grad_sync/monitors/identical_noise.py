"""Warns when all ranks draw the same noise for their different samples, as they do with one seed."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from ...comm.collectives import is_readable
from ...comm.digest import ordered_sum
from ...reporting import Finding, Location, Rule, calling_line
from ...torch_private.jit import scripted_as
from ...torch_private.reducer import has_compiled
from ...utils.devices import is_capturing
from ...utils.interception import intercepting, original
from ...utils.random_state import DeviceRandomState
from ...utils.trees import tensors_in
from .base import Monitor, Step

IDENTICAL_NOISE = Rule(
    name="identical-noise",
    what="All ranks draw the same noise.",
    why="One device gives each sample noise of its own. Here the samples of different ranks share theirs.",
    example="torch.manual_seed(0)\n...\nnoise = torch.randn_like(x)",
    remedy="After prepare and shard, give each rank its own seed: "
    "torch.manual_seed(torch.initial_seed() + ddpfix.rank())",
    patched=False,
)
# Dropout uses none of these.
_FUNCTIONS: list[Any] = [
    *((torch, name) for name in ("bernoulli", "normal", "rand", "randint", "randn")),
    *((torch, name) for name in ("rand_like", "randint_like", "randn_like")),
    *((torch.Tensor, name) for name in ("exponential_", "normal_", "uniform_")),
]
_RECORDED_STEP = 2
_MAX_DRAWS = 16

_Draws = tuple[int, set[int]]  # a rank's seed, and the checksums of its draws


class IdenticalNoise(Monitor[_Draws]):
    """Records the draws with one row for each sample, from the second step's first call to the third's.

    So it sees the script's draws as well as forward's. A run that has drawn nothing by then is left alone.
    """

    rule = IDENTICAL_NOISE

    def __init__(self) -> None:
        self._generators: DeviceRandomState | None = None
        self._recording = contextlib.ExitStack()
        self._batch_sizes: set[int] = set()
        self._draws: dict[Location, int] = {}

    def pre_forward(self, step_number: int, inputs: object) -> None:
        tensors = list(filter(is_readable, tensors_in(inputs))) if step_number <= _RECORDED_STEP else []
        if step_number < _RECORDED_STEP and self._generators is None:
            self._generators = DeviceRandomState(
                [torch.device("cpu"), *(each.device for each in tensors[:1])]
            )
        elif step_number == _RECORDED_STEP and self._generators is not None:
            is_recorded = torch.randn is not original(torch, "randn")  # for another model
            # Compiled code checks that torch's functions are the same objects as before.
            if self._generators.changed_devices() and not has_compiled() and not is_recorded:
                self._batch_sizes = {len(each) for each in tensors[:1] if each.ndim}
                self._recording.enter_context(intercepting(_FUNCTIONS, self._draw))
                wrappers = [(getattr(*each), original(*each)) for each in _FUNCTIONS]
                self._recording.enter_context(scripted_as(wrappers))
            self._generators = None
        elif step_number > _RECORDED_STEP:
            self.close()

    def close(self) -> None:
        self._recording.close()

    def is_due(self, step: Step) -> bool:
        if step.number > _RECORDED_STEP:
            self.close()
        return step.has_all_ranks and step.number == _RECORDED_STEP + 1

    def collect(self, step: Step) -> _Draws:
        return torch.initial_seed(), set(self._draws.values())

    def check(self, step: Step, by_rank: Mapping[int, _Draws]) -> Finding | None:
        # A few random labels may be equal by chance, so the seeds have to be equal too.
        if len(by_rank) < 2 or len({seed for seed, _ in by_rank.values()}) > 1:
            return None
        for line, checksum in self._draws.items():
            if all(checksum in checksums for _, checksums in by_rank.values()):
                return self.rule.finding("", line, action="the noise was left as it is.")
        return None

    def _draw(self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        noise = original(owner, name)(*args, **kwargs)
        if torch.compiler.is_compiling() or kwargs.get("generator") is not None or not is_readable(noise):
            return noise
        is_per_sample = noise.numel() > 1 and len(noise) in self._batch_sizes
        is_stochastic_depth = name in ("bernoulli", "rand") and noise.ndim > 2 and noise.numel() == len(noise)
        if is_per_sample and not is_stochastic_depth and len(self._draws) < _MAX_DRAWS and not is_capturing():
            line = calling_line()
            if line is not None and (noise != noise.flatten()[0]).any():
                self._draws.setdefault(line, int(ordered_sum(noise)))
        return noise
