"""Counts how many GPUs the calls really use, so that an idle one is never silent."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ..grad_sync.rules import IDLE_GPUS
from ..reporting import Layout, Reporter, calling_line
from ..utils.compiling import uncompiled
from ..utils.hooks import HookSet

# A few calls say little, and evaluation is often a small part of a script that trains.
_CALLS_BEFORE_WARNING = {True: 8, False: 32}  # by whether gradients are enabled


class Idle(NamedTuple):
    """Why a call left some GPU idle, and how to put it to work."""

    cause: str
    remedy: str = "launch with torchrun"


_BYPASSED = Idle(
    "the script calls the model's children, and never the model",
    "call model(...) itself, or launch with torchrun",
)


@dataclass
class _Tally:
    """The calls of one grad mode."""

    by_gpu_count: Counter[int] = field(default_factory=Counter)
    idle: Counter[Idle] = field(default_factory=Counter)


class GpuUsage:
    """For one model in one process. It warns at most once."""

    def __init__(self, reporter: Reporter, skip: Collection[str]) -> None:
        self._reporter = reporter
        self._may_warn = IDLE_GPUS.name not in skip
        self._tallies = {True: _Tally(), False: _Tally()}  # by whether gradients are enabled
        self._expected = 0
        self._hooks = HookSet()

    def expect(self, gpu_count: int) -> None:
        """The number of GPUs that the engine would use, for a report before any call has been counted."""
        has_counted = any(tally.by_gpu_count for tally in self._tallies.values())
        self._expected = max(gpu_count, self._expected) if has_counted else gpu_count

    def count(
        self, used: int, available: int, idle: Idle | None = None, *, is_training: bool = False
    ) -> None:
        """`idle` is None for a call of which the user has been warned."""
        is_training |= torch.is_grad_enabled()
        tally = self._tallies[is_training]
        tally.by_gpu_count[used] += 1
        if idle is None or used == available:
            return
        tally.idle[idle] += 1
        calls, idle_calls = tally.by_gpu_count.total(), tally.idle.total()
        # Training that uses every GPU excuses an evaluation that does not.
        other_calls = 0 if is_training else self._tallies[True].by_gpu_count.total()
        if (
            self._may_warn
            and idle_calls >= _CALLS_BEFORE_WARNING[is_training]
            and 2 * idle_calls > calls + other_calls
        ):
            self._may_warn = False
            cause, remedy = tally.idle.most_common(1)[0][0]
            problem = f"{idle_calls} of {calls + other_calls} calls left a GPU idle: {cause}."
            fix = f'{remedy}. If that is intended, pass skip=("idle-gpus",)'
            action = "the results are right, but slower than they could be."
            self._reporter.advise(
                IDLE_GPUS.finding("", calling_line(), problem=problem, action=action, fix=fix)
            )

    def watch_for_bypass(self, model: nn.Module, has_had_call: Callable[[], bool]) -> None:
        """Until the model itself is called, count each backward pass as a step that trains its children."""
        passes: Counter[int] = Counter()  # by the id of a parameter

        @uncompiled
        def on_gradient(parameter: torch.Tensor) -> None:
            if has_had_call() or not self._may_warn:
                self._hooks.remove()
            elif parameter.is_cuda and self._expected > 1:
                passes[id(parameter)] += 1
                if passes[id(parameter)] > self._tallies[True].by_gpu_count.total():
                    self.count(1, self._expected, _BYPASSED, is_training=True)

        for parameter in model.parameters():
            self._hooks.on_gradient(parameter, on_gradient)

    def stop_watching(self) -> None:
        self._hooks.remove()

    def describe(self) -> Layout | None:
        counts = self._tallies[True].by_gpu_count or self._tallies[False].by_gpu_count
        usual = max(counts, key=lambda used: (counts[used], used), default=self._expected)
        if usual > 1:
            return Layout("DataParallel", f"{usual} GPUs")
        return Layout("DataParallel", "one GPU") if self._expected > 1 else None
