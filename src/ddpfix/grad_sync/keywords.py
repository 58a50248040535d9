"""DDP's keywords: which exist, and what they mean for ddpfix's own exchange."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeGuard

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..torch_private.reducer import CommHook, comm_hook_of

REPLACED_SEARCH = "find_unused_parameters=True was replaced by supervision, which needs no search."

_PREPARE_ARGUMENTS = (
    "example",
    "strategy",
    "device_ids",
    "split",
    "gather",
    "skip",
    "strict",
    "sync_batch_norm",
)
_MEBIBYTE = 1 << 20
_DEFAULT_BUCKET_BYTES = (_MEBIBYTE, 25 * _MEBIBYTE)  # as in DDP: a small first bucket is ready early
# ddpfix's own exchange honours these or does not need them. With any other, stock DDP runs.
_UNDERSTOOD = frozenset(
    [
        "batched_grad_copy",
        "broadcast_buffers",
        "bucket_cap_mb",
        "bucket_cap_mb_list",
        "check_reduction",
        "device_mesh",
        "dim",
        "find_unused_parameters",
        "forward_sync_buffers",
        "gradient_as_bucket_view",
        "init_sync",
        "output_device",
        "process_group",
        "skip_all_reduce_unused_params",
    ]
)


@cache
def ddp_keywords() -> frozenset[str]:
    return frozenset(inspect.signature(DistributedDataParallel).parameters) - {"module"}


def check_ddp_kwargs(kwargs: Mapping[str, Any]) -> None:
    """Raise for what DDP would refuse only at the first step."""
    for name in kwargs:
        if name not in ddp_keywords():
            nearest = get_close_matches(name, [*sorted(ddp_keywords()), *_PREPARE_ARGUMENTS], n=1, cutoff=0.5)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
            raise TypeError(
                f"ddpfix.prepare got the keyword {name!r}, which neither it nor this torch's "
                f"DistributedDataParallel takes. {remedy}"
            )
    group, mesh = kwargs.get("process_group"), kwargs.get("device_mesh")
    if group is not None and mesh is not None:
        raise ValueError("ddpfix.prepare got both process_group and device_mesh. Pass one of them.")
    if group is not None and not is_group(group) and group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"process_group must come from torch.distributed.new_group, but it is {group!r}.")
    if mesh is not None and getattr(mesh, "ndim", None) != 1:
        raise ValueError(f'device_mesh must have one dimension, but it is {mesh!r}. Pass mesh["dp"], say.')
    sizes = {
        "bucket_cap_mb": [kwargs.get("bucket_cap_mb")],
        "bucket_cap_mb_list": kwargs.get("bucket_cap_mb_list"),
    }
    for name, caps in sizes.items():
        is_list = isinstance(caps, list | tuple | None)
        if not is_list or not all(
            cap is None or (isinstance(cap, int | float) and cap >= 0) for cap in caps or ()
        ):
            raise ValueError(f"{name} must give sizes in MiB, such as 25, but it is {kwargs[name]!r}.")


def is_group(value: object) -> TypeGuard[dist.ProcessGroup]:
    return isinstance(value, dist.ProcessGroup)


def chosen_group(kwargs: Mapping[str, Any]) -> dist.ProcessGroup | None:
    """The user's group, or None for the default one."""
    mesh = kwargs.get("device_mesh")
    return kwargs.get("process_group") if mesh is None else mesh.get_group(0)


def keyword_needing_stock(kwargs: Mapping[str, Any]) -> str | None:
    """The first keyword that only stock DDP can honour, as a message shows it."""
    for name, value in kwargs.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            return f"{name}=True" if value is True else name
    return None


def without_buffer_sync() -> dict[str, Any]:
    """The keyword that stops this torch's DDP from broadcasting buffers."""
    # The older keyword is deprecated, but only it also leaves out the first broadcast.
    return {"broadcast_buffers" if "broadcast_buffers" in ddp_keywords() else "forward_sync_buffers": False}


@dataclass
class SyncSettings:
    """What DDP's keywords say about one model's gradients and buffers. Only `comm_hook` changes later."""

    bucket_bytes: tuple[int, ...] = _DEFAULT_BUCKET_BYTES
    as_views: bool = False
    broadcasts_weights: bool = True
    broadcasts_first_buffers: bool = True
    broadcasts_buffers: bool = True
    comm_hook: CommHook | None = None

    @classmethod
    def from_keywords(cls, kwargs: Mapping[str, Any]) -> "SyncSettings":
        caps = kwargs.get("bucket_cap_mb_list") or [kwargs.get("bucket_cap_mb")]
        older, newer = kwargs.get("broadcast_buffers"), kwargs.get("forward_sync_buffers")
        return cls(
            bucket_bytes=tuple(int(cap * _MEBIBYTE) for cap in caps if cap is not None)
            or _DEFAULT_BUCKET_BYTES,
            as_views=bool(kwargs.get("gradient_as_bucket_view")),
            broadcasts_weights=bool(kwargs.get("init_sync", True)),
            broadcasts_first_buffers=newer is not None or older is None or bool(older),
            broadcasts_buffers=bool(newer) if newer is not None else older is None or bool(older),
        )

    @classmethod
    def from_wrapper(cls, ddp: DistributedDataParallel) -> "SyncSettings":
        caps = tuple(getattr(ddp, "bucket_bytes_cap_list", ())) or (ddp.bucket_bytes_cap,)
        return cls(
            bucket_bytes=_DEFAULT_BUCKET_BYTES if caps == _DEFAULT_BUCKET_BYTES[1:] else caps,
            as_views=ddp.gradient_as_bucket_view,
            # DDP's constructor paired them by position, which is wrong if ranks order them differently.
            broadcasts_first_buffers=ddp.broadcast_buffers,
            broadcasts_buffers=ddp.broadcast_buffers,
            comm_hook=comm_hook_of(ddp),
        )
