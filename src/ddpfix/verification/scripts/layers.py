"""Keeps a few values of each sample as it passes through the model, and compares those of two runs.

They only explain a difference that the gradients have shown. Calls are matched by their order on each device,
since a replica's layers are other objects than the model's.
"""

import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...batch.trial.deterministic import DeterministicMode
from ...comm.collectives import is_plain
from ...torch_private.dynamo import is_under_compile
from ...torch_private.modules import STATISTICS_LAYER, active_modes, is_transformed
from ...torch_private.operators import without_function_modes
from ...utils.random_state import RandomState
from ...utils.trees import tensors_in
from .events import LayerCall, Rows, StepCalls
from .loaders import LoaderRecorder

BATCH_NORM = "batch norm"
_MAX_CALLS, _MAX_TENSORS, _MAX_ROWS = 500, 8, 1024
_VALUES_OF_OUTPUT, _VALUES_OF_IDS = 8, 32
_TOLERANCE = 1e-3


class _OutermostCall(NamedTuple):
    """A call of a module that the script has made itself."""

    module: nn.Module
    thread: int
    inputs: list[Rows]  # filled in as it returns, since only then are its keyword arguments given
    random_state: RandomState


class ForwardRecorder:
    """Global hooks on all modules."""

    def __init__(self, loaders: LoaderRecorder) -> None:
        self._loaders, self._forwards = loaders, StepCalls()
        self._call: _OutermostCall | None = None
        self._layers: dict[int, nn.Module] = {}  # by the id of each `LayerCall`
        self._names: dict[int, str] = {}
        register = nn.modules.module.register_module_forward_hook
        has_kwargs = "with_kwargs" in inspect.signature(register).parameters  # from torch 2.6 on
        nn.modules.module.register_module_forward_pre_hook(self._before)
        register(self._after, always_call=True, **({"with_kwargs": True} if has_kwargs else {}))

    @property
    def is_in_call(self) -> bool:
        return self._call is not None

    def take(self, names: Mapping[int, str]) -> StepCalls:
        """What was recorded since the last time. `names` has modules' paths by their ids."""
        self._names.update(names)
        forwards, layers = self._forwards, self._layers
        self._forwards, self._layers = StepCalls(), {}
        if not forwards.inputs:  # the script calls no module, or a compiled function does
            forwards.iterations |= self._loaders.use_recent()
        for calls in forwards.layers.values():
            calls[:] = [each._replace(name=self._names.get(id(layers[id(each)]), "")) for each in calls]
        return forwards

    def _before(self, module: nn.Module, args: Any) -> None:
        if is_under_compile() or self._call is not None:
            return
        if self._loaders.phase is None and not _is_only_called_under_ddp(module):
            gpus = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
            self._call = _OutermostCall(module, threading.get_ident(), [], RandomState(gpus))

    def _after(self, module: nn.Module, *arguments_and_output: Any) -> None:
        if is_under_compile() or (call := self._call) is None:
            return
        *arguments, output = arguments_and_output
        is_outermost = module is call.module and threading.get_ident() == call.thread
        is_in_trial = any(isinstance(mode, DeterministicMode) for mode in active_modes())
        if torch.is_grad_enabled() and not is_in_trial and not is_transformed():
            self._record_layer(module, output, call)
        if is_outermost and not is_in_trial:
            self._call, iterations = None, self._loaders.use_recent()
            if torch.is_grad_enabled() and not is_transformed():
                self._record_inputs(arguments, call)
                self._forwards.iterations |= iterations
                if torch.is_autocast_enabled():  # a compiled model's layers do not show their dtype
                    self._note_dtype(torch.get_autocast_dtype("cuda"))
                self._forwards.draws_noise |= call.random_state.has_changed()

    def _record_layer(self, module: nn.Module, output: Any, call: _OutermostCall) -> None:
        values = next((each for each in tensors_in(output) if _is_readable(each)), None)
        if values is None or not values.is_floating_point() or next(module.children(), None) is not None:
            return
        if values.requires_grad:
            self._note_dtype(values.dtype)
        self._forwards.count += hasattr(module, "weight")
        is_norm = isinstance(module, STATISTICS_LAYER) and "Instance" not in type(module).__name__
        calls = self._forwards.layers.setdefault(str(values.device), [])
        # A loss, or another layer without weights, may rightly reduce over the batch.
        if (is_norm or hasattr(module, "weight") or isinstance(module, nn.RNNBase)) and len(
            calls
        ) < _MAX_CALLS:
            with without_function_modes():
                views = _first_values(values.detach())
            calls.append(LayerCall(BATCH_NORM if is_norm else type(module).__name__, "", views, call.inputs))
            self._layers[id(calls[-1])] = module

    def _note_dtype(self, dtype: torch.dtype) -> None:
        self._forwards.epsilon = max(self._forwards.epsilon, torch.finfo(dtype).eps)

    def _record_inputs(self, arguments: Any, call: _OutermostCall) -> None:
        if len(self._forwards.inputs) < _MAX_CALLS:
            tensors = [each for each in tensors_in(arguments) if _is_readable(each) and each.grad_fn is None]
            with without_function_modes():
                call.inputs.extend(_summaries(each.detach()) for each in tensors[:_MAX_TENSORS])
            self._forwards.inputs.append(call.inputs)


def _is_only_called_under_ddp(module: nn.Module) -> bool:
    """The wrapper, and a LightningModule whose forward has been replaced by its `training_step`."""
    is_redirected = "lightning" in (getattr(vars(module).get("forward"), "__module__", None) or "")
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)


def _is_readable(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_complex() and tensor.dim() > 0 < tensor.numel()


def _first_values(output: torch.Tensor) -> list[Rows]:
    """Those at each sample's first position, which padding at its end does not change."""
    if output.dim() == 1:
        output = output[:, None]
    views = [output, output.transpose(0, 1)] if output.dim() == 3 else [output]
    corner: Any = (slice(_MAX_ROWS), *[0] * (output.dim() - 2), slice(_VALUES_OF_OUTPUT))
    return [view[corner].tolist() for view in views]


def _summaries(tensor: torch.Tensor) -> Rows:
    """A sample's first token ids or labels, or sums of its values, which zero padding does not change."""
    rows = tensor[:_MAX_ROWS].reshape(min(len(tensor), _MAX_ROWS), -1)
    if not rows.is_floating_point():
        return rows[:, :_VALUES_OF_IDS].long().tolist()
    rows = rows.double().nan_to_num(0, 1, -1)
    weights = torch.arange(1, rows.shape[1] + 1, dtype=rows.dtype, device=rows.device).sin()
    return torch.stack([rows.abs().sum(1), (rows * weights).sum(1)], dim=1).tolist()


class LayerDifference(NamedTuple):
    """The first layer that returns other values for some sample than on one device."""

    layer: LayerCall
    has_other_inputs: bool  # the script gave the model other samples


def first_difference(reference: StepCalls, by_rank: Sequence[StepCalls]) -> LayerDifference | None:
    expected = max(reference.layers.values(), key=len, default=[])
    devices = [calls for each in by_rank for calls in each.layers.values()]
    tolerance = max(_TOLERANCE, 4 * reference.epsilon)
    for index, layer in enumerate(expected):
        parts = [calls[index] for calls in devices if index < len(calls)]
        if not parts or any(part.kind != layer.kind for part in parts):
            return None
        views = zip(layer.views, *(part.views for part in parts), strict=False)
        if not any(_are_same_samples(whole, own, tolerance) for whole, *own in views):
            # The replicas of one process share their outermost call.
            inputs = list({id(part.inputs): part.inputs for part in parts}.values())
            return LayerDifference(layer, not _are_same_inputs(layer.inputs, inputs))
    return None


def has_other_samples(reference: StepCalls, by_rank: Sequence[StepCalls]) -> bool:
    """Whether the step's first call had inputs on one device that it did not have on several."""
    if not reference.inputs or not all(each.inputs for each in by_rank):
        return False
    return not _are_same_inputs(reference.inputs[0], [each.inputs[0] for each in by_rank])


def _are_same_inputs(expected: list[Rows], by_rank: list[list[Rows]]) -> bool:
    """A wrapper may be given more tensors than the model, so each has only to be among the others."""
    tensors = list(zip(*by_rank, strict=False))
    return not tensors or all(
        any(_are_same_samples(whole, parts, _TOLERANCE / 10) or _is_joined(whole, parts) for parts in tensors)
        for whole in expected
    )


def _is_joined(whole: Rows, parts: Sequence[Rows]) -> bool:
    """Whether the parts are columns of the whole, as the ranks' batches of time-major input are."""
    if any(len(part) != len(whole) for part in parts):
        return False
    if isinstance(whole[0][0], float):
        total = sum(row[0] for part in parts for row in part)
        return abs(total - sum(row[0] for row in whole)) <= 1e-6 * total
    joined = ([each for part in parts for each in part[index]] for index in range(len(whole)))
    return all(sorted(row) == sorted(other) for row, other in zip(whole, joined, strict=True))


def _are_same_samples(whole: Rows, parts: Sequence[Rows], tolerance: float) -> bool:
    """Whether every row of either is in the other. Their order, and repeats, do not matter."""
    width = min(len(rows[0]) for rows in (whole, *parts))
    ours, theirs = (
        torch.tensor([row[:width] for row in rows], dtype=torch.float64).nan_to_num(0, 1e30, -1e30)
        for rows in (whole, [row for part in parts for row in part])
    )
    limit = tolerance * ours.abs().max() if isinstance(whole[0][0], float) else 0
    is_near = torch.cdist(ours, theirs, p=float("inf")) <= limit
    if len(whole) == _MAX_ROWS:  # only some rows were kept
        return bool(is_near.any())
    return bool(is_near.any(0).all() and is_near.any(1).all())
