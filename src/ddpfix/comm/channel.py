"""Small messages between the hosts of a group. They use gloo, so reading one never waits for a GPU."""

import contextlib
import pickle
import struct
import time
import zlib
from datetime import timedelta
from functools import partial
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from ..reporting import calling_line, debug
from ..reporting.locations import quoted
from ..reporting.wording import ranks_phrase
from ..torch_private.reducer import gloo_group, store_of, timeout_of
from .interfaces import routed_address
from .missing_rank import SAME_ORDER, MissingRankDetector, missing_rank_message
from .rendezvous import RanksMissing, fresh_store

Message = TypeVar("Message")

# Places where ranks wait for each other, as error messages name them.
START_OF_TRAINING = "the start of training"
END_OF_BACKWARD = "the end of backward"
END_OF_JOIN = "the end of Join"

_HEADER = struct.Struct("<II")  # the length of a message, and a checksum of the point that it is sent from
_GIVES_WAY = 1  # a bit of that checksum
_FIRST_CAPACITY = 512
_MAX_KEPT_CAPACITY = 1 << 13
_QUIET_WAIT = timedelta(seconds=0.25)  # a longer wait is recorded in the store, which costs a round trip
_CONNECT_TIMEOUT = timedelta(seconds=60)
_MAX_MARGIN = timedelta(seconds=15)


class Channel:
    """All-gathers Python objects within one process group, and names the rank that does not take part.

    Making one is a collective: every rank of `group`, and no other, has to. After one failure the ranks no
    longer agree on which message is next, so every later call raises the same error. Messages pair up by
    their order, so each says which point it is sent from, and ranks at different points get an error.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, where: str = START_OF_TRAINING
    ) -> None:
        """`device`: where messages go if gloo cannot connect the hosts. `where`: as in `all_gather`."""
        self.group, self._device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self._sequence_number = 0
        store = self._meet(where)
        self._missing_ranks = MissingRankDetector(
            store, self.rank, self.ranks, self._timeout, lambda: str(self._sequence_number + 1)
        )
        self._buffer = _MessageBuffer(_FIRST_CAPACITY, self.size)
        self._failure: str | None = None
        self._gloo = self._connect(store)
        self.is_on_host = self._gloo is not None  # if not, messages are collectives on `group` itself

    def messages_so_far(self) -> int:
        return self._sequence_number

    def close(self) -> None:
        """Let go of the group and its store, and end the threads and connections. Not a collective."""
        self._failure = "ddpfix: the process group has been destroyed."
        self._missing_ranks.close()
        del self._missing_ranks, self._gloo, self.group

    def all_gather(
        self,
        message: Message,
        what: str,
        where: str,
        *,
        point: str = "",
        remedy: str = SAME_ORDER,
        gives_way: bool = False,
    ) -> list[Message]:
        """Every rank's message, in rank order. Equal messages come back as one object.

        `what` names the message in the debug log. `where` names the place in the script, for the error that
        says which rank did not reach it. All ranks must give the same `point`, which by default is `where`.
        If they do not, the error has the `remedy` of each. But a rank that `gives_way` then gets no
        messages and goes on, and the others send theirs again.
        """
        if self._failure is not None:
            raise RuntimeError(self._failure)
        data, code = pickle.dumps(message), zlib.crc32((point or where).encode()) & ~_GIVES_WAY
        code |= _GIVES_WAY * gives_way
        buffer = self._buffer
        received = self._transfer(buffer, data, code, what, where)
        while len({each & ~_GIVES_WAY for each in buffer.codes()}) > 1:
            if gives_way:
                return []
            if not any(each & _GIVES_WAY for each in buffer.codes()):
                self._raise_for_different_points(where, remedy)
            received = self._transfer(buffer, data, code, what, where)
        if received is None:  # every rank sees the same lengths, so all of them send again
            longest = max(buffer.lengths())
            buffer = _MessageBuffer(longest + longest // 4, self.size)
            received = self._transfer(buffer, data, code, what, where)
            assert received is not None
            if longest <= _MAX_KEPT_CAPACITY:
                self._buffer = buffer
        messages = {each: pickle.loads(each) for each in set(received)}
        return [messages[each] for each in received]

    def _raise_for_different_points(self, where: str, remedy: str) -> NoReturn:
        line = quoted(calling_line())
        places = self.all_gather((where, line, remedy), "where each rank is", where, point="different points")
        ranks_at: dict[tuple[str, str], list[int]] = {}
        for rank, place in zip(self.ranks, places, strict=True):
            ranks_at.setdefault(place[:2], []).append(rank)
        lines = [f"  {ranks_phrase(ranks)}: {name}, at {line}" for (name, line), ranks in ranks_at.items()]
        remedies = dict.fromkeys(remedy for _, _, remedy in places)
        self._failure = "\n".join(["ddpfix: the ranks wait in different collectives.", *lines, *remedies])
        raise RuntimeError(self._failure)

    def _timeout(self) -> timedelta:
        """Read each time, since a script may raise it. It ends before NCCL's watchdog ends the process."""
        timeout = timeout_of(self.group)
        return timeout - min(timeout / 10, _MAX_MARGIN)

    def _meet(self, where: str) -> "dist.Store":
        if debug.is_on:
            debug.log(f"host channel: waiting for ranks {self.ranks} at {where}")
        start = time.monotonic()
        try:
            return fresh_store(store_of(self.group), self.rank, self.size, self._timeout())
        except RanksMissing as error:
            missing = [self.ranks[rank] for rank in error.ranks]
            message = missing_rank_message(missing, self.ranks[self.rank], where, start)
            raise RuntimeError(message) from None

    def _connect(self, store: "dist.Store") -> "dist.ProcessGroupGloo | None":
        """A gloo group of the same ranks. None on every rank if any of them could not connect."""
        all_gather = partial(self._missing_ranks.all_gather, where=START_OF_TRAINING)
        routed = routed_address(store, partial(all_gather, "address"))
        # The route to the master need not lead to the other ranks, so gloo's own choice is tried next.
        for attempt, address in enumerate([""] if routed is None else [routed, ""]):
            if debug.is_on:
                debug.log(f"host channel: connecting over gloo{address and f' from {address}'}")
            gloo, timeout = None, min(self._timeout() / 4, _CONNECT_TIMEOUT)
            with contextlib.suppress(RuntimeError):
                own_store = dist.PrefixStore(f"gloo/{attempt}", store)
                gloo = gloo_group(own_store, self.rank, self.size, timeout, address)
            if "no" not in all_gather(f"connect/{attempt}", "no" if gloo is None else "yes"):
                return gloo
        return None

    def _transfer(
        self, buffer: "_MessageBuffer", data: bytes, code: int, what: str, where: str
    ) -> list[bytes] | None:
        """One all-gather of `buffer`. None if some rank's message did not fit."""
        buffer.write(data, code)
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
        options.timeout = self._timeout()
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
            dist.all_gather(incoming, outgoing, group=self.group)
            for on_host, on_device in zip(buffer.incoming, incoming, strict=True):
                on_host.copy_(on_device)


class _MessageBuffer:
    """Tensors of one fixed size for an all-gather. Each holds a header, then as much of a message as fits."""

    def __init__(self, capacity: int, ranks: int) -> None:
        self._capacity = capacity
        memory = [bytearray(_HEADER.size + capacity) for _ in range(ranks + 1)]
        self._outgoing_bytes, *self._incoming_bytes = memory
        with torch.inference_mode(False):
            self.outgoing, *self.incoming = (torch.frombuffer(each, dtype=torch.uint8) for each in memory)

    def write(self, data: bytes, code: int) -> None:
        framed = _HEADER.pack(len(data), code) + data[: self._capacity]
        self._outgoing_bytes[: len(framed)] = framed

    def lengths(self) -> list[int]:
        return [_HEADER.unpack_from(each)[0] for each in self._incoming_bytes]

    def codes(self) -> list[int]:
        return [_HEADER.unpack_from(each)[1] for each in self._incoming_bytes]

    def read(self) -> list[bytes] | None:
        """Every rank's message. None if one of them was cut short."""
        lengths = self.lengths()
        if max(lengths) > self._capacity:
            return None
        pairs = zip(self._incoming_bytes, lengths, strict=True)
        return [bytes(each[_HEADER.size : _HEADER.size + length]) for each, length in pairs]
