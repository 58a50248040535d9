"""The private names of `nn.Module`, of replicas and of autograd that the wrapper and the patches use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import _symbolic_trace
from torch.nn.parallel.replicate import _broadcast_coalesced_reshape
from torch.overrides import TorchFunctionMode

TENSOR_TABLES = ("_parameters", "_buffers")
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_OPTION_TABLES = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
BACKWARD_HOOK_TABLES = ("_backward_pre_hooks", "_backward_hooks")
COMPILED_CALL = "_compiled_call_impl"
FORMER_PARAMETERS = "_former_parameters"
IS_REPLICA = "_is_replica"
CALL = "_call_impl"
REPLICATE = "_replicate_for_data_parallel"
COMPILED_CHILD = "_orig_mod"
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
STATISTICS_LAYER = nn.modules.batchnorm._NormBase
# What RNN layers derive from their weights, and keep up to date by themselves.
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"})
_is_fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def broadcast(tensors: list[torch.Tensor], devices: Sequence[torch.device], *, detach: bool) -> list[Any]:
    """The tensors' copies on each GPU, through torch's own Broadcast."""
    copies = _broadcast_coalesced_reshape(tensors, [device.index for device in devices], detach)
    return copies or [[] for _ in devices]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a tensor that is not a leaf."""
    tensor._is_param = True  # type: ignore[attr-defined]


def is_lazy(tensor: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """A number that in-place writes advance, except those through `.data` or in inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def write_stamps(tensors: list[torch.Tensor]) -> list[object]:
    """For each tensor, a value that changes when it is written in place or its `.data` is assigned."""
    with torch._C.DisableTorchFunction():  # a mode would make each read many times slower
        return [
            (version_of(each), each.data_ptr() if each.layout is torch.strided else 0) for each in tensors
        ]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_compiled_wrapper(module: nn.Module) -> bool:
    return COMPILED_CHILD in module._modules and type(module).__module__.startswith("torch._dynamo")


def is_compiled(value: Any) -> bool:
    """Whether a module or a function is what `torch.compile` returned."""
    if isinstance(value, nn.Module):
        return is_compiled_wrapper(value)
    return "_torchdynamo_orig_callable" in vars(value) and not vars(value).get("_torchdynamo_disable")


def runs_compiled_call(frame: Any) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"].startswith(
        "torch._dynamo"
    )


def backward_keeps_graph() -> bool:
    """True where torch is too old to tell."""
    return getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)()


def at_end_of_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def caches_parametrizations() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


def is_tracing() -> bool:
    return torch.jit.is_tracing() or _is_fx_tracing()


def is_transformed() -> bool:
    """Whether `vmap`, `grad` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def active_modes() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def reentrant_checkpoint_context(frame: Any) -> Any:
    """The autograd node of the custom Function whose `forward` this frame runs, or None."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount or code.co_varnames[0] == "self":
        return None
    context = frame.f_locals.get(code.co_varnames[0])
    return context if isinstance(context, torch.autograd.function.BackwardCFunction) else None


def checkpoint_record(frame: Any) -> Any:
    """Where this frame is a non-reentrant `checkpoint` call: the object that holds its `recompute_fn`."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint" or "gen" not in frame.f_code.co_varnames:
        return None
    generator_frame = getattr(frame.f_locals.get("gen"), "gi_frame", None)
    return generator_frame.f_locals.get("new_frame") if generator_frame else None
