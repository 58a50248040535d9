"""The private names of `nn.Module`, of replicas and of autograd that the wrapper and the patches use."""

import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.fx import _symbolic_trace
from torch.nn.parallel._functions import Gather
from torch.nn.parallel.replicate import _broadcast_coalesced_reshape
from torch.overrides import TorchFunctionMode

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
TENSOR_TABLES = (PARAMETERS, BUFFERS)
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_OPTION_TABLES = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
BACKWARD_HOOK_TABLES = ("_backward_pre_hooks", "_backward_hooks")
COMPILED_CALL = "_compiled_call_impl"
FORMER_PARAMETERS = "_former_parameters"
STATE_DICT_HOOKS = "_state_dict_hooks"
IS_REPLICA = "_is_replica"
NAMED_MEMBERS = "_named_members"
CALL = "_call_impl"
DISTRIBUTION_SAMPLERS = ("_sample_dirichlet", "_standard_gamma")
PACK_SEQUENCE = "_pack_padded_sequence"
PAD_SEQUENCE = "_pad_packed_sequence"
REPLICATE = "_replicate_for_data_parallel"
COMPILED_CHILD = "_orig_mod"
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
STATISTICS_LAYER = nn.modules.batchnorm._NormBase
# What RNN layers derive from their weights, and keep up to date by themselves.
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"})
_is_fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing

# These run for each module of each replica, so they are not functions in Python.
TableOf = Callable[[nn.Module], dict[str, Any]]
children_of: TableOf = attrgetter(CHILDREN)
parameters_of: TableOf = attrgetter(PARAMETERS)
buffers_of: TableOf = attrgetter(BUFFERS)


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Those of `model.modules()`, breadth first. That method builds each path, and takes far longer."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def has_lazy_parameter(modules: Sequence[nn.Module]) -> bool:
    one_of_each_class = {type(each): each for table in map(parameters_of, modules) for each in table.values()}
    return any(map(is_lazy, one_of_each_class.values()))


def broadcast(tensors: list[torch.Tensor], devices: Sequence[torch.device], *, detach: bool) -> list[Any]:
    """The tensors' copies on each GPU, through torch's own Broadcast."""
    copies = _broadcast_coalesced_reshape(tensors, [device.index for device in devices], detach)
    return copies or [[] for _ in devices]


class _GatherWithoutZeros(Gather):
    """torch's own turns a missing gradient into zeros, which are as large as the result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:  # type: ignore[override]
        ctx.set_materialize_grads(False)
        return Gather.forward(ctx, *args)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:  # type: ignore[override]
        return (None,) * len(ctx.needs_input_grad) if gradient is None else Gather.backward(ctx, gradient)


def gather_along(tensors: Sequence[torch.Tensor], dim: int, device: torch.device) -> torch.Tensor:
    """Tensors from several GPUs concatenated on one, through torch's own Gather."""
    return _GatherWithoutZeros.apply(device.index, dim, *tensors)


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


def is_compiled_checkpoint(function: object) -> bool:
    """Whether it is the operator that `torch.compile` puts in the place of `checkpoint`."""
    return isinstance(function, torch._ops.HigherOrderOperator) and "checkpoint" in function.name()


def break_graph() -> None:
    torch._dynamo.graph_break()


def backward_keeps_graph() -> bool:
    """True where torch is too old to tell."""
    return getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def caches_parametrizations() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


def is_tracing() -> bool:
    return torch.jit.is_tracing() or _is_fx_tracing()


def is_dynamo_asking() -> bool:
    """Whether this thread is inside torch.compile's tracer, as opposed to the code that it traces."""
    return not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


def outside_transforms() -> Any:
    """A block in which `vmap` and `grad` do not wrap the results of operations."""
    return torch._C._DisableFuncTorch()


def is_transformed() -> bool:
    """Whether `vmap`, `grad` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def active_modes() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def is_managed_by_fsdp(module: nn.Module) -> bool:
    # By package name, since importing FSDP is slow and not every build has it.
    packages = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    return type(module).__module__.startswith(packages) or "_is_fsdp_managed_module" in vars(module)


def custom_function_of(node: Node) -> type | None:
    """The `autograd.Function` subclass that made this node. None for one of torch's own operators."""
    return getattr(node, "_forward_cls", None)


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def backward_hook_table(tensor: torch.Tensor) -> Mapping[int, object]:
    """The table that `register_hook` will add to. It stays valid after the tensor is gone."""
    tensor.register_hook(id).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def is_full_backward() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()
