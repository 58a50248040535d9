"""Process groups for simulated GPUs: gloo does the work, under NCCL's name and with its refusals."""

import datetime
import inspect
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..machine import Gpu, machine
from ..patching import MonkeyPatches, Original
from ..tags import place_of, tag, tensors_in

_COLLECTIVES = """
    allreduce_coalesced broadcast reduce allgather allgather_coalesced gather scatter reduce_scatter
    alltoall alltoall_base all_to_all_single all_gather_single_coalesced reduce_scatter_single_coalesced
"""
_POINT_TO_POINT = "send recv recv_anysource"
_FLAT_COLLECTIVES = "all_gather_single _allgather_base reduce_scatter_single _reduce_scatter_base"


@dataclass
class _Group:
    """What is known of a gloo group that was asked for as NCCL. Only such groups get NCCL's refusals."""

    backends: dict[str, "dist.Backend"]  # by device type, as the user asked for them
    store: "dist.Store"
    bound_device: torch.device | None
    connected: list[Gpu] = field(default_factory=list)  # the GPUs on which it has run a collective


_groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()


def _new_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    config = dist.BackendConfig(backend)
    backends = dict(config.get_device_backend_map())
    bound_device = call.arguments.pop("device_id", None)
    if "nccl" not in backends.values():
        return original(*call.args, **call.kwargs)
    call.arguments.update(backend=dist.Backend("gloo"), backend_options=None)
    group, store = original(*call.args, **call.kwargs)
    if store is not None:  # this rank is a member
        world = dist.distributed_c10d._world
        world.pg_map[group], world.pg_backend_config[group] = (backend, store), str(config)
        _groups[group] = _Group(backends, store, bound_device)
    return group, store


def _check_tensors(group: Any, values: Any, *, connect: bool = True) -> None:
    simulated = _groups.get(group)
    if simulated is None:
        return
    for tensor in tensors_in(values):
        gpu = place_of(tensor)
        if gpu is None and "cpu" not in simulated.backends:
            raise RuntimeError("No backend type associated with device type cpu")
        if connect and gpu is not None and gpu not in simulated.connected:
            _connect(group, simulated, gpu)


def _connect(group: Any, simulated: _Group, gpu: Gpu) -> None:
    """NCCL connects the ranks when a GPU is first used, and refuses two ranks on the same one."""
    # Ranks that see one GPU each are taken to have been given different ones.
    if len(machine.gpus) > 1:
        keys = [f"simulated-gpu/{len(simulated.connected)}/{rank}" for rank in range(group.size())]
        simulated.store.set(keys[group.rank()], str(gpu))
        gpus = [simulated.store.get(key).decode() for key in keys]
        # The rank that hosts the store must not fail, and take it down, before all have read it.
        dist.ProcessGroup.barrier(group, dist.BarrierOptions()).wait()
        for rank, name in enumerate(gpus):
            if gpus.index(name) != rank:
                raise dist.DistBackendError(
                    "NCCL error: invalid usage\nLast error:\nDuplicate GPU detected : "
                    f"rank {gpus.index(name)} and rank {rank} both on CUDA device {name}"
                )
    simulated.connected.append(gpu)


def _collective(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    _check_tensors(group, (*args, *kwargs.values()))
    return original(group, *args, **kwargs)


def _all_reduce(original: Original, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """NCCL averages integers too, and gloo does not."""
    options = args[0] if args else kwargs.get("opts")
    is_average = isinstance(options, dist.AllreduceOptions) and options.reduceOp == dist.ReduceOp.AVG
    if (
        group not in _groups
        or not is_average
        or any(each.is_floating_point() or each.is_complex() for each in tensors)
    ):
        return _collective(original, group, tensors, *args, **kwargs)
    work = _collective(original, group, tensors, dist.AllreduceOptions())
    work.wait()
    for each in tensors:
        each.div_(group.size(), rounding_mode="trunc")
    return work


def _point_to_point(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    _check_tensors(group, (*args, *kwargs.values()), connect=False)
    return original(group, *args, **kwargs)


def _flat_collective(
    original: Original, group: Any, output: Tensor, source: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """NCCL compares only the numbers of elements, where gloo compares shapes."""
    if group in _groups:
        output, source = output.view(-1), source.reshape(-1)
    return _collective(original, group, output, source, *args, **kwargs)


def _barrier(original: Original, group: Any, opts: Any = None, **kwargs: Any) -> Any:
    if not isinstance(opts, dist.BarrierOptions):
        return original(group, *([] if opts is None else [opts]), **kwargs)
    opts.device, opts.device_ids = torch.device("cpu"), []
    return original(group, opts)


def _bucket_tensors(original: Original, bucket: Any) -> Any:
    return tag(original(bucket), place_of(bucket.parameters()[0]))


def _with_callback(original: Original, future: Any, callback: Callable[..., Any]) -> Any:
    """Gloo calls it in a thread that Python did not start."""
    gpu = machine.gpus[machine.thread.current_index]

    def simulated_callback(done: Any) -> Any:
        with machine.simulating(), machine.current(gpu):
            return callback(done)

    return original(future, simulated_callback)


def _log_construction(original: Original, *args: Any) -> None:
    """Under TORCH_DISTRIBUTED_DEBUG=DETAIL this crashes torch 2.13 on any gloo group. It only fills a log."""
    if dist.get_debug_level() != dist.DebugLevel.DETAIL:
        original(*args)


def _hash_tensors(tensors: list[Tensor]) -> int:
    """DETAIL logs it for each object that is sent through NCCL. A CPU build lacks it."""
    return zlib.crc32(b"".join(bytes(each.tolist()) for each in tensors))


def _answer_for_nccl(patches: MonkeyPatches, name: str, answer: Callable[[_Group], Any]) -> None:
    original = vars(dist.ProcessGroup)[name]

    def read(group: Any) -> Any:
        return answer(_groups[group]) if group in _groups else original.fget(group)

    patches.set(dist.ProcessGroup, name, property(read, original.fset))


def install(patches: MonkeyPatches) -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    patches.set(c10d, "_NCCL_AVAILABLE", True)
    # torch asks for it whenever a collective raises.
    patches.set(torch._C, "_nccl_version", lambda: 2 << 32)
    patches.set(torch._C, "_nccl_version_suffix", lambda: b"")
    patches.set(c10d, "default_pg_nccl_timeout", datetime.timedelta(minutes=10))
    if not hasattr(c10d, "ProcessGroupNCCL"):  # torch tests backends against it once NCCL is available
        patches.set(c10d, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {}))
    patches.wrap(c10d, "_new_process_group_helper", _new_group)

    for names, wrapper in (
        (_COLLECTIVES, _collective),
        (_POINT_TO_POINT, _point_to_point),
        (_FLAT_COLLECTIVES, _flat_collective),
        ("allreduce", _all_reduce),
        ("barrier", _barrier),
    ):
        for name in names.split():
            if hasattr(dist.ProcessGroup, name):
                patches.wrap(dist.ProcessGroup, name, wrapper)
    # DDP's constructor communicates from C++, through these.
    patches.wrap(dist, "_verify_params_across_processes", _collective)
    patches.wrap(dist, "_broadcast_coalesced", _collective)

    patches.wrap(dist.Logger, "set_construction_data_and_log", _log_construction)
    patches.set(torch._C._distributed_c10d, "_hash_tensors", _hash_tensors)

    # Barriers, and collectives on Python objects, choose their device from these.
    _answer_for_nccl(patches, "_device_types", lambda group: list(map(torch.device, group.backends)))
    _answer_for_nccl(patches, "bound_device_id", lambda group: group.bound_device)
    for name in ("buffer", "gradients"):
        patches.wrap(dist.GradBucket, name, _bucket_tensors)
    for name in ("then", "add_done_callback"):
        patches.wrap(torch._C.Future, name, _with_callback)
