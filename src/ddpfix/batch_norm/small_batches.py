"""Without `sync_batch_norm=True`: says once that a layer takes its statistics from only a few values."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..comm import launcher
from ..reporting import Reporter
from ..torch_private.dynamo import is_under_compile
from .rules import SMALL_BATCH_NORM

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_WATCHED_CALLS = 3  # one small batch may be a warm-up
_ENOUGH_VALUES = 8


class SmallBatchWatcher:
    """Watches a rank's first calls that train. Its hooks exist only while one of those runs."""

    def __init__(self, reporter: Reporter, skip: Collection[str]) -> None:
        self._reporter = reporter
        self.calls_left = 0 if SMALL_BATCH_NORM.name in skip else _WATCHED_CALLS
        self._counts: dict[str, list[int]] = defaultdict(list)  # of values for each channel, by layer

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        paths = {each: path for path, each in model.named_modules() if isinstance(each, _LAYERS)}

        def record(layer: Any, args: tuple[Any, ...]) -> None:
            if not is_under_compile() and layer.training and args and torch.is_tensor(args[0]):
                self._counts[paths[layer]].append(args[0].numel() // max(layer.num_features, 1))

        with contextlib.ExitStack() as hooks:
            for layer in paths:
                hooks.enter_context(layer.register_forward_pre_hook(record))
            yield
        self.calls_left -= 1
        if not self.calls_left:
            self._report()

    def _report(self) -> None:
        # With few ranks the whole batch is not much larger, so less is lost.
        enough = min(_ENOUGH_VALUES, 2 * dist.get_world_size()) if launcher.has_group() else 0
        for path, counts in self._counts.items():
            if len(counts) > 1 and 0 < max(counts) < enough:
                problem = f"Batch norm sees only {max(counts)} values for each channel on this rank."
                action = "each rank goes on with statistics of its own."
                self._reporter.advise(
                    SMALL_BATCH_NORM.finding(path, problem=f"{problem} {SMALL_BATCH_NORM.why}", action=action)
                )
                return
