"""Compares the weights of a model that is called again and again with no exchange in between."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ...comm.collectives import is_plain
from ...comm.digest import Digest, grouped
from ...reporting import Finding, calling_line
from ...torch_private.reducer import store_of
from ..param_table import ParamTable
from .rules import DIFFERENT_MODELS, UNEXCHANGED_UPDATE


class UpdatesWithoutExchange:
    """It uses the store and no collective, since the other ranks may not be calling the model at all.

    Of two neighbouring ranks, at least the later one finds the other's digest. A script that averages its
    updates itself has equal digests, and one that only evaluates has constant ones and sends nothing.

    One rank may make extra calls, to log samples say, so the same call may come at different points of the
    script. Digests are therefore compared only if both ranks have also made the same number of collectives.
    """

    def __init__(self, unused_numbers: Iterator[int], count_collectives: Callable[[], int]) -> None:
        """`unused_numbers` tell apart the models of one process, whose keys share a store."""
        self._unused_numbers, self._number = unused_numbers, -1
        self._count_collectives = count_collectives
        self._has_reported = False
        self._start_over(0)

    def post_exchange(self) -> None:
        self._start_over(2 * max(self._calls, 1))  # a step of accumulation has many calls

    def _start_over(self, usual_calls: int) -> None:
        self._usual_calls, self._calls = usual_calls, 0
        self._unread: list[tuple[int, int, Digest]] = []  # after so many calls and so many collectives
        self._seen: set[int] = set()
        self._published: dict[str, str] = {}

    def pre_call(self, params: ParamTable, group: dist.ProcessGroup) -> Finding | None:
        self._calls += 1
        extra = self._calls - self._usual_calls
        if extra <= 0 or self._has_reported:
            return None
        if extra & (extra - 1) == 0:
            digest = Digest(grouped(filter(is_plain, params.parameters)))
            self._unread.append((self._calls, self._count_collectives(), digest))
        while self._unread and self._unread[0][-1].is_ready():
            call, collectives, digest = self._unread.pop(0)
            self._seen.add(digest.value())
            # One change may be a layer that has initialised itself, which the next exchange repairs.
            if len(self._seen) > 2 and self._differs(f"{collectives}/{call}", digest.value(), group):
                self._has_reported = True
                problem = (
                    f"The weights have changed over {call} calls with no exchange, and differ between ranks. "
                    + UNEXCHANGED_UPDATE.why
                )
                return UNEXCHANGED_UPDATE.finding(
                    "", calling_line(), problem=problem, action=DIFFERENT_MODELS
                )
        return None

    def _differs(self, point: str, digest: int, group: dist.ProcessGroup) -> bool:
        if self._number < 0:
            self._number = next(self._unused_numbers)
        prefix = f"ddpfix/updates/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._number}"
        store, rank = dist.PrefixStore(prefix, store_of(group)), group.rank()
        self._published[point] = str(digest)
        with contextlib.suppress(RuntimeError):  # the store's host may have finished and gone
            store.set(f"{point}/{rank}", str(digest))
            for published, own in self._published.items():
                for key in (f"{published}/{rank - 1}", f"{published}/{rank + 1}"):
                    if store.check([key]) and store.get(key).decode() != own:
                        return True
        return False
