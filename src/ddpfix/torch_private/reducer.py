"""The private names of DDP, of its reducer and of the autograd engine that the gradient exchange uses.

Each is looked up when it is used, so that on a torch without one, ddpfix still imports and runs stock DDP.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

# Paths from `torch`.
REQUIRED_NAMES = (
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._will_engine_execute_node",
    "_C.DisableTorchFunctionSubclass",
    "_foreach_copy_",
    "_utils._flatten_dense_tensors",
    "_utils._unflatten_dense_tensors",
    "Tensor._post_accumulate_grad_hooks",
    "autograd._is_checkpoint_valid",
    "autograd.Variable._execution_engine.queue_callback",
    "distributed._compute_bucket_assignment_by_size",
    "distributed._register_comm_hook",
    "distributed.distributed_c10d._get_process_group_store",
    "distributed.Logger",
    "distributed.Reducer._autograd_hook",
    "distributed.Reducer._get_zeros_like_grad_buckets",
    "distributed.Reducer._remove_autograd_hooks",
    "distributed.Reducer._reset_state",
    "distributed.Reducer._run_comm_hook",
    "distributed.Reducer.prepare_for_backward",
    "nn.parallel.DistributedDataParallel._build_debug_param_to_name_mapping",
    "nn.parallel.DistributedDataParallel._build_params_for_reducer",
    "nn.parallel.DistributedDataParallel._ddp_init_helper",
    "nn.parallel.DistributedDataParallel._get_ddp_logging_data",
    "nn.parallel.DistributedDataParallel._post_forward",
    "nn.parallel.DistributedDataParallel._pre_forward",
)
# Without one of these, only a detail is lost.
OPTIONAL_NAMES = (
    "distributed.distributed_c10d._world.pg_group_ranks",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "distributed.ProcessGroupGloo._Options._devices",
    "nn.parallel.DistributedDataParallel._active_ddp_module",
)
PRE_FORWARD = "_pre_forward"
POST_FORWARD = "_post_forward"
JOIN_CONFIG = "_join_config"
IGNORED_NAMES = "_ddp_params_and_buffers_to_ignore"
NO_BACKWARD = -1  # the task id outside every backward pass

_torch: Any = torch
_dist: Any = dist


class CommHook(NamedTuple):
    """The arguments of `register_comm_hook`."""

    state: object
    function: Callable[..., Any]


def missing_names(names: Sequence[str] = REQUIRED_NAMES) -> list[str]:
    """Those of `names` that this torch lacks."""
    missing = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    return missing


def task_id_reader() -> Callable[[], int]:
    """A function that gives the id of the running backward pass. A nested pass has an id of its own."""
    return _torch._C._current_graph_task_id


def is_in_backward() -> bool:
    return _torch._C._current_graph_task_id() != NO_BACKWARD


def is_full_backward() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`."""
    return _torch.autograd._is_checkpoint_valid()


def running_node() -> Node | None:
    """In a final callback: the node that started the nested pass that is ending. None in the outermost."""
    return _torch._C._current_autograd_node()


def queue_final_callback(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, which may be a nested one."""
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Node) -> bool:
    """Whether the running backward pass reaches this node."""
    return _torch._C._will_engine_execute_node(node)


StreamKey = tuple[int, int, int]  # its id, its GPU and its kind of device


def current_stream_key(gpu: int) -> StreamKey:
    """Unlike `torch.cuda.current_stream`, this is cheap enough to call for each gradient."""
    return _torch._C._cuda_getCurrentStream(gpu)


def stream_with(key: StreamKey) -> torch.cuda.Stream:
    return _torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def gradient_hook_count(parameter: torch.Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())


def without_subclass_dispatch() -> AbstractContextManager[None]:
    return _torch._C.DisableTorchFunctionSubclass()


def pre_hook_table(module: nn.Module) -> Any:
    return module._forward_pre_hooks


def post_hook_tables(module: nn.Module) -> tuple[Any, Any]:
    """The forward hooks, and by the same keys those of them that run after an error too."""
    return module._forward_hooks, module._forward_hooks_always_called


def registered_tensors(root: nn.Module) -> tuple[list[torch.Tensor | None], list[torch.Tensor | None]]:
    """What is in the slots for parameters and for buffers. Several times as fast as `parameters()`."""
    modules: list[Any] = [root]
    parents, parameters, buffers = set(), [], []
    for module in modules:
        if module is not None:
            tables = module.__dict__
            parameters += tables["_parameters"].values()
            if tables["_buffers"]:
                buffers += tables["_buffers"].values()
            if tables["_modules"] and id(module) not in parents:
                parents.add(id(module))
                modules += tables["_modules"].values()
    return parameters, buffers


def flattened(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One vector of all the values. It may share the memory of a lone tensor."""
    return _torch._utils._flatten_dense_tensors(tensors)


def copy_each(targets: list[Any], sources: list[Any]) -> None:
    if targets:
        _torch._foreach_copy_(targets, sources)


def copy_from_flat(tensors: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    _torch._foreach_copy_(list(tensors), _torch._utils._unflatten_dense_tensors(flat, tensors))


def store_of(group: dist.ProcessGroup) -> "dist.Store":
    return _dist.distributed_c10d._get_process_group_store(group)


def gloo_group(
    store: "dist.Store", rank: int, size: int, timeout: timedelta, address: str
) -> "dist.ProcessGroupGloo":
    """One that listens on `address`. With "", gloo chooses."""
    gloo = _dist.ProcessGroupGloo
    if not address or not hasattr(gloo, "_Options"):
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)


class _RankTable(dict[int, int]):
    """torch's table of one group's ranks. Unlike a plain dict, it can have a finalizer."""


def on_destroy(group: dist.ProcessGroup, callback: Callable[[], None]) -> None:
    """Call `callback` inside the `destroy_process_group` that ends this group. It must not hold the group.

    torch has no hook for that, but it deletes its table of the group's ranks there.
    """
    tables = getattr(getattr(_dist.distributed_c10d, "_world", None), "pg_group_ranks", {})
    if group in tables:
        if not isinstance(tables[group], _RankTable):
            tables[group] = _RankTable(tables[group])
        weakref.finalize(tables[group], callback).atexit = False


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The group's present timeout."""
    for device in ("cuda", "cpu"):
        try:
            return group._get_backend(torch.device(device)).options._timeout
        except (AttributeError, RuntimeError):
            continue
    return dist.default_pg_timeout


def all_backends() -> list[Any]:
    """Those of every process group, one for each kind of device. `collectives_so_far` takes them too."""
    backends = []
    for group in list(getattr(getattr(_dist.distributed_c10d, "_world", None), "pg_group_ranks", ())):
        for device in ("cpu", "cuda"):
            with suppress(AttributeError, RuntimeError):
                backends.append(group._get_backend(torch.device(device)))
    return backends


def collectives_so_far(group: dist.ProcessGroup) -> int:
    """A number that each collective on the group advances. Constant where the backend keeps none."""
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return 0


def bucket_layout(parameters: Sequence[torch.Tensor], limits: Sequence[int]) -> list[list[int]]:
    """DDP's assignment of parameters to buckets, as positions in `parameters`. `limits` are in bytes."""
    return _dist._compute_bucket_assignment_by_size(list(parameters), list(limits))[0]


class Reducer:
    """torch's reducer without its autograd hooks, so that the caller decides when a bucket is launched.

    It launches a bucket once `mark_ready` has been called for each of its parameters. With the last bucket it
    queues a final callback, which waits for all of them, so that call must come inside a backward pass.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        layout: Sequence[Sequence[int]],
        group: dist.ProcessGroup,
        *,
        as_views: bool = False,
        comm_hook: CommHook | None = None,
    ) -> None:
        limits = [0] * len(layout)  # only for its log
        self.native = _dist.Reducer(list(parameters), layout, limits, group, gradient_as_bucket_view=as_views)
        self.native._remove_autograd_hooks()
        if comm_hook is not None:
            _dist._register_comm_hook(self.native, *comm_hook)
        self.mark_ready: Callable[[int], None] = self.native._autograd_hook

    def begin(self) -> None:
        # Without the reset, its list of ready gradients would grow for a rebuild that we never ask for.
        self.native._reset_state()
        self.native.prepare_for_backward([])

    def all_reduce_zeros(self, buckets: slice) -> None:
        for bucket in self.native._get_zeros_like_grad_buckets()[buckets]:
            self.native._run_comm_hook(bucket).wait()


def kept_apart_by_replicate(root: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters and buffers that torch's composable `replicate` leaves to each rank."""
    state_class = getattr(sys.modules.get("torch.distributed._composable.replicate"), "_ReplicateState", None)
    for module in root.modules() if state_class else ():
        for hook in module._forward_pre_hooks.values():
            state: Any = getattr(hook, "__self__", None)
            if type(state) is not state_class:
                continue
            yield from module.buffers()
            if state.has_initialized:
                exchanged = set(map(id, state._param_list))
                yield from (each for each in module.parameters() if id(each) not in exchanged)
            else:
                yield from (each for ignored in state._init_args[1] for each in ignored.parameters())


def _apply_optimizer_in_backward() -> Any:
    return sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")


def parameters_stepped_in_backward() -> int:
    """How many parameters of this process `_apply_optimizer_in_backward` has been given."""
    return len(getattr(_apply_optimizer_in_backward(), "param_to_acc_grad_map", ()))


def optimizers_in_backward(parameter: torch.Tensor) -> list[torch.optim.Optimizer]:
    return getattr(parameter, "_in_backward_optimizers", [])


def hooks_that_step(parameter: torch.Tensor) -> Iterator[tuple[dict[int, Any], int]]:
    """For each hook that runs those optimizers: the table that holds it, and its key."""
    for handle in _apply_optimizer_in_backward().param_to_optim_hook_handle_map.get(parameter, ()):
        if handle.id in (table := handle.hooks_dict_ref() or {}):
            yield table, handle.id


def is_shard(parameter: torch.Tensor) -> bool:
    """Whether FSDP has given each rank another part of it, in an ordinary tensor."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def has_compiled() -> bool:
    """Whether torch.compile has compiled anything in this process."""
    return bool(getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats"))


def awaits_first_static_step(ddp: DistributedDataParallel) -> bool:
    """A wrapper with a static graph fails an internal assertion if its first step is under `no_sync`."""
    return ddp.static_graph and not getattr(ddp, "_static_graph_delay_allreduce_enqueued", True)


def active_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running, if any."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def buffer_sync_counts_as_write() -> bool:
    """Whether stock DDP's broadcast in a second forward makes the first one's backward raise."""
    code = getattr(getattr(DistributedDataParallel, "_sync_buffers", None), "__code__", None)
    return code is not None and "_unsafe_preserve_version_counter" not in code.co_names


def comm_hook_of(ddp: DistributedDataParallel) -> CommHook | None:
    return next((CommHook(state, hook) for hook, state in ddp._comm_hooks), None)


def is_joining(joinable: nn.Module | None) -> bool:
    """Whether an enabled `Join` was made with this model or wrapper."""
    config = getattr(joinable, JOIN_CONFIG, None)
    return config is not None and config.enable


def throws_when_one_joins(joinable: nn.Module | None) -> bool:
    return is_joining(joinable) and getattr(joinable, JOIN_CONFIG).throw_on_early_termination


def keeps_batch_statistics(module: nn.Module) -> bool:
    """Whether the module has batch norm's buffers. By name, since many such layers are not subclasses."""
    return "running_mean" in module._buffers or "running_var" in module._buffers


def share_tables(shell: nn.Module, model: nn.Module) -> None:
    """Make `shell` have the parameters, buffers and children of `model`, without referring to `model`."""
    for table in ("_parameters", "_buffers", "_modules", IGNORED_NAMES):
        if table in vars(model):
            vars(shell)[table] = vars(model)[table]


def feature_tied_to_own_reducer(ddp: DistributedDataParallel) -> str | None:
    """What this wrapper does that only works while its own reducer listens to autograd."""
    hook = comm_hook_of(ddp)
    features = {
        "static_graph=True": ddp.static_graph,
        "mixed_precision": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
        "the Python reducer of torch.compile": getattr(ddp, "_use_python_reducer", False),
        "a buffer hook": hasattr(ddp, "buffer_hook"),
        "an optimizer that runs in backward": (hook is not None and steps_an_optimizer(hook.function))
        or any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters()),
    }
    feature = next((name for name, is_on in features.items() if is_on), None)
    if feature is None and hook is None and ddp._get_ddp_logging_data().get("comm_hook"):
        return "a built-in comm hook"
    return feature


def steps_an_optimizer(comm_hook: Callable[..., Any]) -> bool:
    """Whether this is one of torch's hooks that overlap the optimizer's step with backward."""
    return getattr(comm_hook, "__module__", "").endswith(("ddp_zero_hook", "optimizer_overlap_hooks"))


def disable_reducer(ddp: DistributedDataParallel) -> None:
    """Free the wrapper's buckets. Lightning still calls its reducer, so an idle one takes the place."""
    ddp.reducer._remove_autograd_hooks()
    idle = torch.zeros(1, device="cpu", requires_grad=True)
    ddp.reducer = Reducer([idle], [[0]], ddp.process_group).native
    ddp.logger = _dist.Logger(ddp.reducer)


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """Undo `disable_reducer`."""
    parameters, sparse = ddp._build_params_for_reducer()
    if parameters:
        ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), False)
        for hook, state in ddp._comm_hooks:
            _dist._register_comm_hook(ddp.reducer, state, hook)
