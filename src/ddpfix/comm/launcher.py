"""What a launcher such as torchrun says about this process, and the group that it describes."""

import atexit
import os
import sys

import torch
import torch.distributed as dist

from ..reporting import debug
from . import interfaces
from .rendezvous import fresh_store

_RENDEZVOUS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_has_seen_group = False


def has_group() -> bool:
    global _has_seen_group
    exists = dist.is_available() and dist.is_initialized()
    _has_seen_group |= exists
    return exists


def has_left_group() -> bool:
    """Whether the script has destroyed its group. What follows that is one process's own work."""
    return not has_group() and _has_seen_group


def is_alive(group: dist.ProcessGroup) -> bool:
    """False once the script has destroyed the group."""
    try:
        return has_group() and (group is dist.group.WORLD or dist.get_backend(group) is not None)
    except (ValueError, RuntimeError):
        return False


def has_several_ranks() -> bool:
    """A launcher's variables count even if some are missing, so that the user gets an error about them."""
    if has_group():
        return dist.get_world_size() > 1
    size = os.environ.get("WORLD_SIZE")
    if size:
        return size.strip() not in ("0", "1", "-1")
    rank, local_rank = number("RANK"), number("LOCAL_RANK")
    return bool(rank or local_rank) or rank == local_rank == 0


def description(group: dist.ProcessGroup | None, device: torch.device | None) -> str:
    """Such as "4 GPUs" or "2 ranks", for the report."""
    size = dist.get_world_size(group) if has_group() else number("WORLD_SIZE")
    kind = "GPU" if device is not None and device.type == "cuda" else "rank"
    return f"{size or 'several'} {kind}{'s' * (size != 1)}"


def number(variable: str) -> int | None:
    """The value of an environment variable, if it is a whole number."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def is_waiting_for_framework() -> bool:
    """Lightning's own launcher sets no RANK: its trainer makes the group later."""
    return not has_group() and "RANK" not in os.environ and {"NODE_RANK", "LOCAL_RANK"} <= os.environ.keys()


def can_send_from(device: torch.device, group: dist.ProcessGroup | None) -> bool:
    return device.type in _device_types(group)


def check_can_send_from(device: torch.device, group: dist.ProcessGroup | None) -> None:
    if not can_send_from(device, group):
        place, served = "the CPU" if device.type == "cpu" else device, _device_types(group)[0]
        raise RuntimeError(
            f"ddpfix: the model and its inputs are on {place}, and the group, with the backend "
            f'"{dist.get_backend_config(group)}", cannot send from there. Call model.to("{served}"), or '
            f'init_process_group("{_backend_for(device.type)}").'
        )


def _device_types(group: dist.ProcessGroup | None) -> list[str]:
    """The backend's name does not tell: one that torch chose is called "undefined"."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _backend_for(device_type: str) -> str:
    backend = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    return backend if dist.is_backend_available(backend) else "gloo"


def default_group(device: torch.device | None) -> dist.ProcessGroup:
    """The default group, made now if the script has made none. With no device, it serves either kind."""
    if not has_group():
        _check_environment()
        if device is not None and device.type == "cuda":
            _check_gpu_count()
        backend = _backend_for("cpu" if device is None else device.type)
        if device is None and torch.cuda.is_available() and not _lacks_gpus():
            on_gpus = _backend_for("cuda")
            backend = backend if on_gpus == backend else f"cpu:{backend},cuda:{on_gpus}"
        if debug.is_on:
            debug.log(f"init_process_group({backend!r}): waiting for {number('WORLD_SIZE')} ranks")
        # With torch's own prefix, gloo and NCCL would read the addresses of an earlier group from the store.
        store, rank, size = next(dist.rendezvous("env://"))
        store = fresh_store(store, rank, size, dist.default_pg_timeout)
        if "gloo" in backend:
            interfaces.choose_for_gloo(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        atexit.unregister(_destroy_after_clean_run)
        atexit.register(_destroy_after_clean_run)
    assert has_group()
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _check_environment() -> None:
    missing = [name for name in _RENDEZVOUS_VARIABLES if not os.environ.get(name)]
    rank, size = number("RANK"), number("WORLD_SIZE")
    if missing:
        fault = f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set"
    elif rank is None or size is None or rank >= size or number("MASTER_PORT") is None:
        values = ", ".join(f"{name}={os.environ[name]!r}" for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        fault = f"{values} do not describe a rank and a port"
    else:
        return
    raise RuntimeError(
        f"ddpfix cannot create the process group: the environment speaks of several ranks, but {fault}. "
        "Start the script with `torchrun --nproc-per-node N`, or call torch.distributed.init_process_group "
        "yourself. For one process, unset RANK, LOCAL_RANK and WORLD_SIZE."
    )


def _local_ranks() -> int:
    return number("LOCAL_WORLD_SIZE") or (number("LOCAL_RANK") or 0) + 1


def _lacks_gpus() -> bool:
    count = torch.cuda.device_count()
    sees_only_its_own = count == 1 and bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return _local_ranks() > count and not sees_only_its_own


def _check_gpu_count() -> None:
    if _lacks_gpus():
        count = torch.cuda.device_count()
        raise RuntimeError(
            f"ddpfix: this machine runs {_local_ranks()} ranks and has {count} GPU{'s' * (count != 1)}, but "
            f"each rank needs one of its own. Start the script with `torchrun --nproc-per-node {count}`."
        )


def keep_group_at_exit() -> None:
    atexit.unregister(_destroy_after_clean_run)


def _destroy_after_clean_run() -> None:
    # After an exception, collectives may be in flight, and NCCL would wait for them.
    if has_group() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
