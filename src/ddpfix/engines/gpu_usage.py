"""Counts how many GPUs the calls really use, so that an idle one is never silent."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch

from ..grad_sync.rules import IDLE_GPUS
from ..reporting import Layout, Reporter, calling_line

# A few calls say little, and evaluation is often a small part of a script that trains.
_CALLS_BEFORE_WARNING = {True: 8, False: 32}  # by whether gradients are enabled


class Idle(NamedTuple):
    """Why a call left some GPU idle, and how to put it to work."""

    cause: str
    remedy: str = "launch with torchrun"


class GpuUsage:
    """For one model in one process. It warns at most once."""

    def __init__(self, reporter: Reporter, skip: Collection[str]) -> None:
        self._reporter = reporter
        self._may_warn = IDLE_GPUS.name not in skip
        self._calls_by_gpu_count: Counter[int] = Counter()
        self._idle_calls: Counter[Idle] = Counter()
        self._calls = 0
        self._expected = 0

    def expect(self, gpu_count: int) -> None:
        """The number of GPUs that the engine would use, for a report before any call has been counted."""
        self._expected = max(gpu_count, self._expected) if self._calls else gpu_count

    def count(self, used: int, available: int, idle: Idle | None = None) -> None:
        """`idle` is None for a call that uses every GPU, and for one of which the user has been warned."""
        self._calls += 1
        self._calls_by_gpu_count[used] += 1
        if idle is None or used == available:
            return
        self._idle_calls[idle] += 1
        idle_calls = self._idle_calls.total()
        is_most = (
            idle_calls >= _CALLS_BEFORE_WARNING[torch.is_grad_enabled()] and 2 * idle_calls > self._calls
        )
        if is_most and self._may_warn:
            self._may_warn = False
            cause, remedy = self._idle_calls.most_common(1)[0][0]
            problem = f"{idle_calls} of the first {self._calls} calls left a GPU idle: {cause}."
            fix = f'{remedy}. If that is intended, pass skip=("idle-gpus",)'
            action = "the results are right, but slower than they could be."
            self._reporter.advise(
                IDLE_GPUS.finding("", calling_line(), problem=problem, action=action, fix=fix)
            )

    def describe(self) -> Layout | None:
        counts = self._calls_by_gpu_count
        usual = max(counts, key=lambda used: (counts[used], used), default=self._expected)
        if usual > 1:
            return Layout("DataParallel", f"{usual} GPUs")
        return Layout("DataParallel", "one GPU") if self._expected > 1 else None
