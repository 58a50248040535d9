"""Batch norm across ranks. Each layer has one all-reduce in forward and one in backward.

A host message comes before each of them and names the layer, so a rank that is anywhere else causes an error
and not a hang. The message also carries the counts, so the host never waits for the GPU.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..comm import collectives
from ..comm.channel import Channel
from ..device_guard.recomputation import hold_during_recomputation
from ..epochs.record import spans_for
from ..epochs.repeats import Repeats
from ..inspection.bytecode import names_in
from ..reporting import Reporter, debug
from ..stack import CallStack
from ..torch_private.modules import IS_REPLICA, active_modes
from ..utils.compiling import uncompiled
from ..utils.hooks import HookSet
from .functional import WholeBatch, combined, moments, values_per_channel
from .mode import BatchNormMode, running_layer
from .rules import UNSYNCED_BATCH_NORM

_REMEDY = (
    "With sync_batch_norm=True, every rank has to call the same batch norm layers in the same order, and "
    "backward has to reach them on every rank. Call a layer on an empty batch in place of skipping it, and "
    "call model.eval() before one rank runs the model alone."
)


class _Arrival(NamedTuple):
    """The host message before an all-reduce."""

    where: str
    call_number: int  # tells two calls of one layer apart
    values: int  # for each channel


class RankBatchNorm:
    """One model's batch norm on one rank. It holds the model weakly, and changes nothing until `hook_layers`.

    The mode is on throughout each call of the model. Hooks turn it on for a layer that runs outside one.
    """

    def __init__(
        self, model: nn.Module, reporter: Reporter, connect: Callable[[torch.device], Channel | None]
    ) -> None:
        """`connect` is called before each exchange, and returns None once there are no other ranks."""
        self._model, self._reporter, self._connect = weakref.ref(model), reporter, connect
        self._hooks: HookSet | None = None
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._calls = 0

    # Turning the mode on

    def run(self, forward: Callable[[], Any]) -> Any:
        self._turn_on(None)
        try:
            return forward()
        finally:
            self._turn_off(None)

    def hook_layers(self) -> None:
        if self._hooks is None and (model := self._model()) is not None:
            if (path := _scripted_layer(model)) is not None:
                problem = f"The layer is in TorchScript. {UNSYNCED_BATCH_NORM.why}"
                action = "each rank normalises its own batch there."
                self._reporter.add(UNSYNCED_BATCH_NORM.finding(path, problem=problem, action=action))
            self._hooks = HookSet()
            self._hooks.around_calls(_modules_with_batch_norm(model), self._before_layer, self._after_layer)

    def remove_hooks(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None

    def _before_layer(self, layer: nn.Module) -> None:
        if _may_take_statistics(layer):
            self._turn_on(layer)

    def _after_layer(self, layer: nn.Module) -> None:
        if _may_take_statistics(layer):
            self._turn_off(layer)

    @uncompiled
    def _turn_on(self, layer: nn.Module | None) -> None:
        self.hook_layers()  # the group may be newer than `prepare`
        if layer is None or not any(isinstance(mode, _RankMode) for mode in active_modes()):
            _RankMode(self, layer).__enter__()

    @uncompiled
    def _turn_off(self, layer: nn.Module | None) -> None:
        for mode in active_modes()[-1:]:
            if isinstance(mode, _RankMode) and mode.layer_id == id(layer):
                mode.__exit__(None, None, None)

    # The exchange

    def whole_moments(self, values: Tensor, mode: BatchNormMode, stack: CallStack) -> WholeBatch:
        """See `BatchPart`."""
        channel = self._connect(values.device)
        if channel is None:
            return WholeBatch(moments(values), values_per_channel(values))
        hold_during_recomputation(mode, stack)
        self._calls += 1
        where = running_layer(stack, self._path_of) + ("" if torch.is_grad_enabled() else " under no_grad")
        assert isinstance(mode, _RankMode)
        if mode.repeats is None:
            spans = spans_for(where, is_asked=False)
            mode.repeats = Repeats([spans], "sync_batch_norm", self._reporter.advise)
        (runs,) = mode.repeats.rows_to_keep([len(values)])
        if (rows := sum(map(len, runs))) < len(values):  # a batch's repeats are its last samples
            values = values[:rows]
        arrival = _Arrival(where, self._calls, values_per_channel(values))
        counts = _meet(channel, arrival)
        # Each rank fills its own row, so that the sum is a gather whose backward is the same sum.
        padding = (0, 0, 0, 0, channel.rank, channel.size - channel.rank - 1)
        parts = _SumOverRanks.apply(nn.functional.pad(moments(values)[None], padding), channel, arrival)
        return WholeBatch(combined(parts, counts), sum(counts), _copies(parts.detach(), counts))

    def _path_of(self, module: nn.Module) -> str | None:
        if module not in self._paths and (model := self._model()) is not None:
            self._paths.update((each, path) for path, each in model.named_modules())
        return self._paths.get(module)


class _RankMode(BatchNormMode):
    """The mode of one call of the model, or of one layer that runs outside such a call."""

    def __init__(self, part: RankBatchNorm, layer: nn.Module | None) -> None:
        super().__init__(part)
        self.layer_id = id(layer)  # only the hook that turned it on turns it off
        # Looked up once, since the loader may have moved on by a recomputation. See [Note: Repeated samples].
        self.repeats: Repeats | None = None


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose backward is itself. The ranks have to have met at `arrival` just before."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, channel: Channel, arrival: _Arrival) -> Tensor:
        ctx.channel, ctx.arrival = channel, arrival
        total = own.clone(memory_format=torch.contiguous_format)
        if debug.is_on:
            collectives.log("all-reduce", arrival.where, total, channel.group)
        dist.all_reduce(total, group=channel.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        arrival = ctx.arrival._replace(where=f"the backward of {ctx.arrival.where}")
        _meet(ctx.channel, arrival)
        return _SumOverRanks.apply(gradient, ctx.channel, arrival), None, None


def _meet(channel: Channel, own: _Arrival) -> list[int]:
    """Each rank's count of values. Raises unless all ranks are at the same call of the same layer."""
    arrivals = channel.all_gather(own, "the count of values", own.where, point="batch norm", remedy=_REMEDY)
    for rank, other in zip(channel.ranks, arrivals, strict=True):
        if other[:2] != own[:2]:
            raise RuntimeError(
                f"ddpfix: rank {channel.ranks[channel.rank]} is at {own.where}, but rank {rank} is at "
                f"{'another call of it' if other.where == own.where else other.where}. {_REMEDY}"
            )
    return [each.values for each in arrivals]


def _copies(parts: Tensor, counts: list[int]) -> Tensor | int:
    """How many ranks hold the same values, as all do after `gather`. It never waits for the GPU."""
    filled = [rank for rank, count in enumerate(counts) if count]
    if len(filled) < 2 or any(counts[rank] != counts[filled[0]] or counts[rank] == 1 for rank in filled):
        return 1
    parts = parts[: len(filled)]  # the ranks that have only repeats are the last
    return 1 + (len(filled) - 1) * (parts == parts[0]).all()


def _may_take_statistics(layer: nn.Module) -> bool:
    """torch.compile traces this, so that a frozen layer does not break its graph."""
    return (layer.training or getattr(layer, "running_mean", None) is None) and not hasattr(layer, IS_REPLICA)


def _scripted_layer(model: nn.Module) -> str | None:
    """The path of a batch norm that trains and that no mode can see."""
    for path, module in model.named_modules():
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if is_scripted and module.training and "BatchNorm" in getattr(module, "original_name", ""):
            return path
    return None


def _modules_with_batch_norm(model: nn.Module) -> Iterator[nn.Module]:
    kinds = set(filter(_mentions_batch_norm, set(map(type, model.modules()))))
    return (each for each in model.modules() if type(each) in kinds)


def _mentions_batch_norm(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any("batch_norm" in names_in(each.__code__) for each in functions if inspect.isfunction(each))
