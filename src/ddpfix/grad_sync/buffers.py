"""Copies buffers after backward, by name, where all ranks agree on their shape."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..comm.channel import END_OF_BACKWARD, Channel
from ..comm.collectives import is_plain
from .param_table import TensorSpec, ignored_names


class BufferDigest(NamedTuple):
    """Checksums of the specs of one rank's buffers, so that the specs are sent only when ranks differ."""

    by_name: int  # ddpfix pairs buffers by name
    by_position: int  # stock DDP pairs them by position


NO_BUFFERS = BufferDigest(0, 0)


def named_buffers(root: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that can be broadcast."""
    ignored = ignored_names(root)
    return {
        name: buffer
        for name, buffer in root.named_buffers()
        if name not in ignored and _can_be_written(buffer)
    }


def _can_be_written(buffer: torch.Tensor) -> bool:
    if is_lazy(buffer) or not is_plain(buffer):
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()  # an expanded tensor's rows share memory


def specs_of(buffers: dict[str, torch.Tensor]) -> list[TensorSpec]:
    return [TensorSpec.of(name, buffer) for name, buffer in buffers.items()]


def in_common(lists: Sequence[Sequence[TensorSpec]]) -> list[str]:
    """The names of the buffers that have the same spec on every rank."""
    return sorted(spec.name for spec in set(lists[0]).intersection(*lists[1:]))


class Buffers:
    """Which of one model's buffers to broadcast. The answer is cached until some rank's buffers change."""

    def __init__(self) -> None:
        self._slots: list[torch.Tensor | None] = []  # held, so that no new tensor gets the id of one
        self._layout: list[object] = []
        self._named: dict[str, torch.Tensor] = {}
        self._specs: list[TensorSpec] = []
        self._digest = NO_BUFFERS
        self._common_names: list[str] = []
        self._common_names_key: list[int] = []  # each rank's digest when they were computed

    def digest(self, root: nn.Module, slots: list[torch.Tensor | None]) -> BufferDigest:
        """`slots`: what `root` has registered as buffers now."""
        layout: list[object] = [
            None if slot is None or is_lazy(slot) else (id(slot), slot.shape, slot.dtype) for slot in slots
        ]
        if layout != self._layout:
            self._slots, self._layout, self._named = slots, layout, named_buffers(root)
            specs = self._specs = specs_of(self._named)
            self._digest = BufferDigest(_checksum(sorted(specs)), _checksum(specs)) if specs else NO_BUFFERS
        return self._digest

    def on_all_ranks(self, digests: Sequence[BufferDigest], channel: Channel) -> dict[str, torch.Tensor]:
        """The buffers that every rank has in one shape, so not a cache that is sized by the input."""
        if NO_BUFFERS in digests:
            return {}
        by_name = [digest.by_name for digest in digests]
        if by_name != self._common_names_key:
            lists = [self._specs]
            if len(set(by_name)) > 1:
                lists = channel.all_gather(self._specs, "the shapes of buffers", END_OF_BACKWARD)
            self._common_names_key, self._common_names = by_name, in_common(lists)
        return {name: self._named[name] for name in self._common_names}


def _checksum(specs: list[TensorSpec]) -> int:
    return zlib.crc32(repr(specs).encode())
