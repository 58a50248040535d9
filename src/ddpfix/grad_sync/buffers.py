"""Copies buffers after backward, by name, where all ranks agree on their shape."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..comm.channel import Channel
from ..comm.collectives import is_plain
from .param_table import Description, ignored_names

Digests = tuple[int, int]  # of the descriptions sorted by name, and in the order of registration
NO_BUFFERS = (0, 0)


def named_buffers(root: nn.Module) -> dict[str, torch.Tensor]:
    ignored = ignored_names(root)
    return {
        name: buffer
        for name, buffer in root.named_buffers()
        if name not in ignored and _can_be_written(buffer)
    }


def _can_be_written(buffer: torch.Tensor) -> bool:
    if is_lazy(buffer) or not is_plain(buffer):
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()  # the rows of an expanded tensor are one


def describe(buffers: dict[str, torch.Tensor]) -> list[Description]:
    return [Description.of(name, buffer) for name, buffer in buffers.items()]


def in_common(lists: Sequence[Sequence[Description]]) -> list[str]:
    return sorted(description.name for description in set(lists[0]).intersection(*lists[1:]))


class Buffers:
    """One model's buffers. They are described anew only when they have changed."""

    def __init__(self) -> None:
        self._slots: list[Any] = []  # held, so that their ids stay theirs
        self._layout: list[object] = []
        self._named: dict[str, torch.Tensor] = {}
        self._descriptions: list[Description] = []
        self._digests = NO_BUFFERS
        self._agreement: tuple[list[int], list[str]] = [], []

    def collect(self, root: nn.Module, slots: list[Any]) -> Digests:
        layout = [
            None if slot is None or is_lazy(slot) else (id(slot), slot.shape, slot.dtype) for slot in slots
        ]
        if layout != self._layout:
            self._slots, self._layout, self._named = slots, [*layout], named_buffers(root)
            described = self._descriptions = describe(self._named)
            self._digests = (_digest(sorted(described)), _digest(described)) if described else NO_BUFFERS
        return self._digests

    def shared(self, digests: Sequence[Digests], channel: Channel) -> dict[str, torch.Tensor]:
        """Those that every rank has, in one shape. A cache that is sized by the input is not among them."""
        by_name = [digest for digest, _ in digests]
        if NO_BUFFERS in digests:
            return {}
        if by_name != self._agreement[0]:
            lists = [self._descriptions]
            if len(set(by_name)) > 1:
                lists = channel.gather(self._descriptions, "the end of backward")
            self._agreement = by_name, in_common(lists)
        return {name: self._named[name] for name in self._agreement[1]}


def _digest(descriptions: list[Description]) -> int:
    return zlib.crc32(repr(descriptions).encode())
