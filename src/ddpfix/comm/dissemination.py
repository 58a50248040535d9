"""An all-gather of bytes in a logarithmic number of rounds, whose size depends on how many ranks differ.

gloo's own all-gather is a ring, with one round and one copy for each rank. This is Bruck's algorithm: in
each round a rank doubles the span of ranks that it has heard from. Equal values of neighbours travel once.
"""

import marshal
import struct
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

FRAME_BYTES = 64
_LENGTH = struct.Struct("<Q")
_FRAME, _REST = 0, 1  # gloo's tags

_Runs = list[tuple[int, bytes]]  # so many consecutive ranks have this value
Shift = Callable[[bytes, int], bytes]


def all_gather(own: bytes, rank: int, size: int, shift: Shift) -> list[bytes]:
    """Every rank's value. `shift(data, n)` sends to the rank n below, and receives from the rank n above."""
    runs: _Runs = [(1, own)]  # from this rank upwards, and around
    known = 1
    while known < size:
        received = marshal.loads(shift(marshal.dumps(_first(runs, size - known)), known))
        if received[0][1] == runs[-1][1]:
            received[0] = runs.pop()[0] + received[0][0], received[0][1]
        runs += received
        known *= 2
    values: list[bytes] = []
    for count, value in runs:
        values += [value] * count
    return values[size - rank :] + values[: size - rank]


def _first(runs: _Runs, ranks: int) -> _Runs:
    kept = []
    for count, value in runs:
        if ranks > 0:
            kept.append((min(count, ranks), value))
        ranks -= count
    return kept


class GlooShift:
    """A receiver has to know the size, so a frame of fixed size goes first and says how much follows."""

    def __init__(self, gloo: "dist.ProcessGroupGloo") -> None:
        self._gloo: Any = gloo
        self._rank, self._size = gloo.rank(), gloo.size()
        self._outgoing, self._incoming = bytearray(FRAME_BYTES), bytearray(FRAME_BYTES)
        self._outgoing_tensor, self._incoming_tensor = _tensor(self._outgoing), _tensor(self._incoming)

    def __call__(self, data: bytes, distance: int, deadline: float) -> bytes:
        """After a timeout gloo closes this rank's connections, so the group cannot be used again."""
        gloo, framed = self._gloo, _LENGTH.pack(len(data)) + data
        target, source = (self._rank - distance) % self._size, (self._rank + distance) % self._size
        self._outgoing[: len(framed)] = framed[:FRAME_BYTES]
        receiving = gloo.recv(self._incoming_tensor, source, _FRAME)
        sending = [gloo.send(self._outgoing_tensor, target, _FRAME)]
        if len(framed) > FRAME_BYTES:
            sending.append(gloo.send(_tensor(bytearray(framed[FRAME_BYTES:])), target, _REST))
        _wait(receiving, deadline)
        end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
        rest = bytearray(max(end - FRAME_BYTES, 0))
        if rest:
            _wait(gloo.recv(_tensor(rest), source, _REST), deadline)
        for work in sending:
            _wait(work, deadline)
        return bytes(self._incoming[_LENGTH.size : end] + rest)


def _tensor(memory: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(memory, dtype=torch.uint8)]


def _wait(work: "dist.Work", deadline: float) -> None:
    # gloo counts in milliseconds, and takes 0 for its default.
    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
