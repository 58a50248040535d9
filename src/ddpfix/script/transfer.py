"""All-gathers tensors of any shapes, in one round trip if they are small and in two otherwise."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..comm import collectives, launcher
from ..reporting import debug
from .peers import Peers

Header = TypeVar("Header")

_MAX_INLINE_BYTES = 6 << 10  # more than this is faster in a collective on the group
_ALIGNMENT = 16  # the widest element
_CPU = torch.device("cpu")


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_gpu: bool
    requires_grad: bool

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Transfer(Generic[Header]):
    """Making one exchanges `header` and the tensors' specs. Check those, then call `receive` on every rank.

    Tensors on a GPU follow in a collective on the group, so the host never waits for the GPU.
    """

    def __init__(self, peers: Peers, tensors: Sequence[torch.Tensor], header: Header) -> None:
        self._peers, self._tensors = peers, tensors
        is_tracked = torch.is_grad_enabled()
        specs = [
            Spec(tuple(each.shape), each.dtype, each.is_cuda, is_tracked and each.requires_grad)
            for each in tensors
        ]
        is_small = _offsets(specs)[-1] <= _MAX_INLINE_BYTES and not any(spec.is_on_gpu for spec in specs)
        inline = _as_bytes(tensors, specs) if is_small else None
        # Plain tuples, since a class's name would take more room in the message than its fields.
        own = header, [tuple(spec) for spec in specs], inline, peers.is_group_idle()
        messages = peers.all_gather(own, "shapes and small tensors")
        self.headers = [message[0] for message in messages]
        self.specs = [[Spec._make(spec) for spec in message[1]] for message in messages]
        self._inline = [message[2] for message in messages if message[2] is not None]
        self._is_group_idle = all(message[3] for message in messages)

    def receive(self) -> list[list[torch.Tensor]]:
        """Each rank's tensors, without gradients, and on whichever device they arrived."""
        received = [[torch.empty(0)] * len(specs) for specs in self.specs]
        if len(self._inline) == self._peers.size:
            return [
                _unpack(_from_bytes(data), specs)
                for data, specs in zip(self._inline, self.specs, strict=True)
            ]
        is_on_gpu = [any(spec.is_on_gpu for spec in column) for column in zip(*self.specs, strict=True)]
        for kind in sorted(set(is_on_gpu)):
            positions = [position for position, each in enumerate(is_on_gpu) if each == kind]
            specs = [[each[position] for position in positions] for each in self.specs]
            send: Callable[..., list[torch.Tensor]] = self._through_channel
            if self._is_group_idle and (kind or launcher.can_send_from(_CPU, self._peers.group)):
                send = self._through_group
            buffers = send([self._tensors[position] for position in positions], specs)
            for rank, buffer in enumerate(buffers):
                for position, tensor in zip(positions, _unpack(buffer, specs[rank]), strict=True):
                    received[rank][position] = tensor
        return received

    def _through_group(self, tensors: list[torch.Tensor], specs: list[list[Spec]]) -> list[torch.Tensor]:
        peers = self._peers
        device = peers.own_gpu() if any(spec.is_on_gpu for each in specs for spec in each) else _CPU
        longest = max(_ALIGNMENT, *(_offsets(each)[-1] for each in specs))
        own = torch.empty(longest, dtype=torch.uint8, device=device)
        _pack(tensors, specs[peers.rank], own)
        buffers = [torch.empty_like(own) for _ in specs]
        if debug.is_on:
            collectives.log("all-gather", peers.where, own, peers.group)
        dist.all_gather(buffers, own, group=peers.group)
        return buffers

    def _through_channel(self, tensors: list[torch.Tensor], specs: list[list[Spec]]) -> list[torch.Tensor]:
        own = _as_bytes(tensors, specs[self._peers.rank])
        return [_from_bytes(data) for data in self._peers.all_gather(own, "tensors")]


def _offsets(specs: Sequence[Spec]) -> list[int]:
    """Where each tensor begins in a buffer of bytes, and then the buffer's length."""
    offsets = [0]
    for spec in specs:
        offsets.append(offsets[-1] + -(-spec.size_in_bytes // _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _unpack(buffer: torch.Tensor, specs: Sequence[Spec]) -> list[torch.Tensor]:
    return [
        buffer[start : start + spec.size_in_bytes].view(spec.dtype).view(spec.shape)
        for start, spec in zip(_offsets(specs), specs, strict=False)
    ]


def _pack(tensors: Sequence[torch.Tensor], specs: Sequence[Spec], buffer: torch.Tensor) -> None:
    for place, tensor in zip(_unpack(buffer, specs), tensors, strict=True):
        place.copy_(tensor.detach())


def _as_bytes(tensors: Sequence[torch.Tensor], specs: Sequence[Spec]) -> bytearray:
    data = bytearray(max(_ALIGNMENT, _offsets(specs)[-1]))
    _pack(tensors, specs, _from_bytes(data))
    return data


def _from_bytes(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
