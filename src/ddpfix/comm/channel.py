"""Small messages between the hosts of a group. They use gloo, so reading one never waits for a GPU."""

import contextlib
import pickle
import time
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..reporting import debug
from ..torch_private.reducer import store_of, timeout_of
from .missing_rank import MissingRankDetector

Message = TypeVar("Message")

# Places where ranks wait for each other, as error messages name them.
START_OF_TRAINING = "the start of training"
END_OF_BACKWARD = "the end of backward"
END_OF_JOIN = "the end of Join"

_LENGTH_BYTES = 8
_FIRST_CAPACITY = 512
_MAX_KEPT_CAPACITY = 1 << 13
_QUIET_WAIT = timedelta(seconds=0.25)  # a longer wait is recorded in the store, which costs a round trip
_CONNECT_TIMEOUT = timedelta(seconds=60)
_MAX_MARGIN = timedelta(seconds=15)


class Channel:
    """All-gathers Python objects within one process group, and names the rank that does not take part.

    Making one is a collective: every rank of `group`, and no other, has to. After one failure the ranks no
    longer agree on which message is next, so every later call raises the same error.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """`device`: where messages go if gloo cannot connect the hosts."""
        self._group, self._device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        # NCCL's watchdog ends the process at the group's timeout, so our error has to come before that.
        self._timeout = timeout_of(group) - min(timeout_of(group) / 10, _MAX_MARGIN)
        store = store_of(group)
        generation = store.add(f"ddpfix/generation/{self.rank}", 1)  # a store can outlive its group
        store = dist.PrefixStore(f"ddpfix/{generation}", store)
        self._missing_ranks = MissingRankDetector(store, self.rank, self.ranks, self._timeout)
        self._sequence_number = 0
        self._buffer = _MessageBuffer(_FIRST_CAPACITY, self.size)
        self._failure: str | None = None
        self._gloo = self._connect(store)
        self.is_on_host = self._gloo is not None  # if not, messages are collectives on `group` itself

    def all_gather(self, message: Message, what: str, where: str) -> list[Message]:
        """Every rank's message, in rank order. Equal messages come back as one object.

        `what` names the message in the debug log. `where` names the place in the script, for the error that
        says which rank did not reach it.
        """
        if self._failure is not None:
            raise RuntimeError(self._failure)
        data = pickle.dumps(message)
        buffer = self._buffer
        received = self._transfer(buffer, data, what, where)
        if received is None:  # every rank sees the same lengths, so all of them send again
            longest = max(buffer.lengths())
            buffer = _MessageBuffer(longest + longest // 4, self.size)
            received = self._transfer(buffer, data, what, where)
            assert received is not None
            if longest <= _MAX_KEPT_CAPACITY:
                self._buffer = buffer
        messages = {each: pickle.loads(each) for each in set(received)}
        return [messages[each] for each in received]

    def _connect(self, store: "dist.Store") -> "dist.ProcessGroupGloo | None":
        """A gloo group of the same ranks. None on every rank if any of them could not connect."""
        if debug.is_on:
            debug.log(f"host channel: waiting for ranks {self.ranks} at {START_OF_TRAINING}")
        self._missing_ranks.all_gather("start", "", START_OF_TRAINING)
        if debug.is_on:
            debug.log("host channel: connecting over gloo")
        gloo = None
        with contextlib.suppress(RuntimeError):
            gloo = dist.ProcessGroupGloo(
                store, self.rank, self.size, min(self._timeout / 4, _CONNECT_TIMEOUT)
            )
        votes = self._missing_ranks.all_gather("connect", "no" if gloo is None else "yes", START_OF_TRAINING)
        return None if "no" in votes else gloo

    def _transfer(self, buffer: "_MessageBuffer", data: bytes, what: str, where: str) -> list[bytes] | None:
        """One all-gather of `buffer`. None if some rank's message did not fit."""
        buffer.write(data)
        self._sequence_number += 1
        tag, start = str(self._sequence_number), time.monotonic()
        if debug.is_on:
            route = "gloo" if self.is_on_host else self._device
            debug.log(f"host message {tag} at {where}: {what} ({len(data)} bytes over {route})")
        try:
            if self._gloo is None:
                self._transfer_on_device(buffer, tag)
            else:
                self._transfer_on_host(self._gloo, buffer, tag)
        except RuntimeError as error:
            self._failure = self._missing_ranks.explain(tag, start, where)
            raise RuntimeError(self._failure) from error
        if debug.is_on:
            debug.log(f"host message {tag} came from every rank")
        return buffer.read()

    def _transfer_on_host(self, gloo: "dist.ProcessGroupGloo", buffer: "_MessageBuffer", tag: str) -> None:
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = self._timeout
        work = gloo.allgather([buffer.incoming], [buffer.outgoing], options)  # type: ignore[attr-defined]
        try:
            work.wait(_QUIET_WAIT)
        except RuntimeError:
            with self._missing_ranks.waiting_at(tag):
                work.wait()

    def _transfer_on_device(self, buffer: "_MessageBuffer", tag: str) -> None:
        outgoing = buffer.outgoing.to(self._device)
        incoming = [torch.empty_like(outgoing) for _ in range(self.size)]
        with self._missing_ranks.waiting_at(tag):
            dist.all_gather(incoming, outgoing, group=self._group)
            for on_host, on_device in zip(buffer.incoming, incoming, strict=True):
                on_host.copy_(on_device)


class _MessageBuffer:
    """Tensors of one fixed size for an all-gather. Each holds a message's length, then as much as fits."""

    def __init__(self, capacity: int, ranks: int) -> None:
        self._capacity = capacity
        memory = [bytearray(_LENGTH_BYTES + capacity) for _ in range(ranks + 1)]
        self._outgoing_bytes, *self._incoming_bytes = memory
        with torch.inference_mode(False):
            self.outgoing, *self.incoming = (torch.frombuffer(each, dtype=torch.uint8) for each in memory)

    def write(self, data: bytes) -> None:
        framed = len(data).to_bytes(_LENGTH_BYTES, "little") + data[: self._capacity]
        self._outgoing_bytes[: len(framed)] = framed

    def lengths(self) -> list[int]:
        return [int.from_bytes(each[:_LENGTH_BYTES], "little") for each in self._incoming_bytes]

    def read(self) -> list[bytes] | None:
        """Every rank's message. None if one of them was cut short."""
        lengths = self.lengths()
        if max(lengths) > self._capacity:
            return None
        pairs = zip(self._incoming_bytes, lengths, strict=True)
        return [bytes(each[_LENGTH_BYTES : _LENGTH_BYTES + length]) for each, length in pairs]
