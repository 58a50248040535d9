"""Small messages between the hosts of a group, so that reading one never waits for a GPU."""

import contextlib
import pickle
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..torch_private.reducer import store_of, timeout_of
from .missing_rank import MissingRankDetector

_LENGTH_BYTES = 8
_FIRST_CAPACITY = 512
_MAX_CAPACITY = 1 << 13
_PATIENCE = timedelta(seconds=0.25)
_CONNECT_TIMEOUT = timedelta(seconds=60)
_MAX_MARGIN = timedelta(seconds=15)


class Channel:
    """Every member of `group`, and nobody else, has to make one."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        # NCCL's watchdog ends the process at the group's timeout, so speak a little before that.
        self._timeout = timeout_of(group) - min(timeout_of(group) / 10, _MAX_MARGIN)
        store = store_of(group)
        generation = store.add(f"ddpfix/generation/{self.rank}", 1)  # a store can outlive its group
        store = dist.PrefixStore(f"ddpfix/{generation}", store)
        self._missing_ranks = MissingRankDetector(store, self.rank, self.ranks, self._timeout)
        self._meetings = 0
        self._mailbox = _Mailbox(_FIRST_CAPACITY, self.size)
        self._failure: str | None = None
        self._host = self._connect(store)

    @property
    def is_on_host(self) -> bool:
        """False where gloo could not connect, and messages travel with the gradients."""
        return self._host is not None

    def gather(self, message: Any, occasion: str) -> list[Any]:
        """Every rank's message. Equal messages come back as one object."""
        if self._failure is not None:
            raise RuntimeError(self._failure)
        data = pickle.dumps(message)
        mailbox = self._mailbox
        self._swap(mailbox, data, occasion)
        longest = max(mailbox.lengths())
        if longest > mailbox.capacity:
            mailbox = _Mailbox(longest + longest // 4, self.size)
            self._swap(mailbox, data, occasion)
            if longest <= _MAX_CAPACITY:
                self._mailbox = mailbox
        letters = mailbox.letters()
        messages = {letter: pickle.loads(letter) for letter in set(letters)}
        return [messages[letter] for letter in letters]

    def _connect(self, store: Any) -> Any:
        self._missing_ranks.poll("start", "", "the start of training")
        host = None
        with contextlib.suppress(RuntimeError):
            host = dist.ProcessGroupGloo(
                store, self.rank, self.size, min(self._timeout / 4, _CONNECT_TIMEOUT)
            )
        votes = self._missing_ranks.poll("connect", "no" if host is None else "yes", "the start of training")
        return None if "no" in votes else host

    def _swap(self, mailbox: "_Mailbox", data: bytes, occasion: str) -> None:
        mailbox.post(data)
        self._meetings += 1
        meeting, arrival = str(self._meetings), time.monotonic()
        try:
            if self._host is None:
                self._swap_on_device(mailbox, meeting)
            else:
                self._swap_on_host(mailbox, meeting)
        except RuntimeError as error:
            self._failure = self._missing_ranks.explain(meeting, arrival, occasion)
            raise RuntimeError(self._failure) from error

    def _swap_on_host(self, mailbox: "_Mailbox", meeting: str) -> None:
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = self._timeout
        work = self._host.allgather([mailbox.incoming], [mailbox.outgoing], options)
        try:
            work.wait(_PATIENCE)
        except RuntimeError:
            with self._missing_ranks.waiting_at(meeting):
                work.wait()

    def _swap_on_device(self, mailbox: "_Mailbox", meeting: str) -> None:
        outgoing = mailbox.outgoing.to(self._device)
        incoming = [torch.empty_like(outgoing) for _ in range(self.size)]
        with self._missing_ranks.waiting_at(meeting):
            dist.all_gather(incoming, outgoing, group=self._group)
            for slot, letter in zip(mailbox.incoming, incoming, strict=True):
                slot.copy_(letter)


class _Mailbox:
    """A slot for each rank: a message's length, and as much of it as fits."""

    def __init__(self, capacity: int, size: int) -> None:
        self.capacity = capacity
        self._slots = [bytearray(_LENGTH_BYTES + capacity) for _ in range(size + 1)]
        with torch.inference_mode(False):
            self.outgoing, *self.incoming = (
                torch.frombuffer(slot, dtype=torch.uint8) for slot in self._slots
            )

    def post(self, data: bytes) -> None:
        letter = len(data).to_bytes(_LENGTH_BYTES, "little") + data[: self.capacity]
        self._slots[0][: len(letter)] = letter

    def lengths(self) -> list[int]:
        return [int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in self._slots[1:]]

    def letters(self) -> list[bytes]:
        pairs = zip(self._slots[1:], self.lengths(), strict=True)
        return [bytes(slot[_LENGTH_BYTES : _LENGTH_BYTES + length]) for slot, length in pairs]
