"""Small messages between the hosts of a group. They use gloo, so reading one never waits for a GPU."""

import contextlib
import hashlib
import pickle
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
from . import dissemination
from .interfaces import routed_address
from .missing_rank import SAME_ORDER, MissingRankDetector, missing_rank_message
from .rendezvous import RanksMissing, fresh_store

Message = TypeVar("Message")

# Places where ranks wait for each other, as error messages name them.
START_OF_TRAINING = "the start of training"
END_OF_BACKWARD = "the end of backward"
END_OF_JOIN = "the end of Join"

_DIGEST_BYTES = 16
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
        self._failure: str | None = None
        gloo = self._connect(store)
        self._shift = None if gloo is None else dissemination.GlooShift(gloo)
        self.is_on_host = gloo is not None  # if not, messages are collectives on `group` itself

    def messages_so_far(self) -> int:
        return self._sequence_number

    def close(self) -> None:
        """Let go of the group and its store, and end the threads and connections. Not a collective."""
        self._failure = "ddpfix: the process group has been destroyed."
        self._missing_ranks.close()
        del self._missing_ranks, self._shift, self.group

    def all_gather(
        self,
        message: Message,
        what: str,
        where: str,
        *,
        point: str = "",
        remedy: str = SAME_ORDER,
        gives_way: bool = False,
        is_usually_equal: bool = False,
    ) -> list[Message]:
        """Every rank's message, in rank order. Equal messages come back as one object.

        `what` names the message in the debug log. `where` names the place in the script, for the error that
        says which rank did not reach it. All ranks must give the same `point`, which by default is `where`.
        If they do not, the error has the `remedy` of each. But a rank that `gives_way` then gets no
        messages and goes on, and the others send theirs again.

        A message that `is_usually_equal` on all ranks is sent only if the ranks' digests of it differ.
        """
        if self._failure is not None:
            raise RuntimeError(self._failure)
        data = pickle.dumps(message)
        point_code = zlib.crc32((point or where).encode()).to_bytes(4, "little")
        header = point_code + bytes([gives_way])
        body = hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest() if is_usually_equal else data
        while True:
            received = self._transfer(header + body, what, where)
            distinct = set(received)
            if all(each.startswith(point_code) for each in distinct):
                break
            if gives_way:
                return []
            if not any(each[len(point_code)] for each in distinct):
                self._raise_for_different_points(where, remedy)
        if is_usually_equal:
            if len(distinct) == 1:
                return [message] * self.size
            received = self._transfer(header + data, what, where)
        messages = {each: pickle.loads(each[len(header) :]) for each in set(received)}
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

    def _transfer(self, data: bytes, what: str, where: str) -> list[bytes]:
        self._sequence_number += 1
        tag, start = str(self._sequence_number), time.monotonic()
        if debug.is_on:
            route = "gloo" if self.is_on_host else self._device
            debug.log(f"host message {tag} at {where}: {what} ({len(data)} bytes over {route})")
        self._missing_ranks.waiting_at = tag
        try:
            if self._shift is None:
                received = self._all_gather_on_device(data)
            else:
                shift = partial(self._shift, deadline=start + self._timeout().total_seconds())
                received = dissemination.all_gather(data, self.rank, self.size, shift)
        except RuntimeError as error:
            self._failure = self._missing_ranks.explain(tag, start, where)
            raise RuntimeError(self._failure) from error
        self._missing_ranks.waiting_at = None
        if debug.is_on:
            debug.log(f"host message {tag} came from every rank")
        return received

    def _all_gather_on_device(self, data: bytes) -> list[bytes]:
        def all_gather(own: torch.Tensor) -> list[list[int]]:
            by_rank = [torch.empty_like(own, device=self._device) for _ in range(self.size)]
            dist.all_gather(by_rank, own.to(self._device), group=self.group)
            return [each.tolist() for each in by_rank]

        with torch.inference_mode(False):
            lengths = [length for (length,) in all_gather(torch.tensor([len(data)], device="cpu"))]
            padded = all_gather(torch.frombuffer(bytearray(data.ljust(max(lengths))), dtype=torch.uint8))
        return [bytes(each[:length]) for each, length in zip(padded, lengths, strict=True)]
