"""Gives the ranks a part of a store that holds no key from an earlier group.

A store can outlive its group: torchrun's lasts through restarts, and through each `init_process_group` of a
k-fold loop. A counter would not tell the attempts apart, since a rank may die before it has counted.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from ..reporting.wording import ranks_phrase

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.2
_VERDICT_DELAY = timedelta(seconds=2)  # the first rank says who is missing when its own wait has ended


class RanksMissing(RuntimeError):
    """Some ranks did not come in time. `ranks` are their indices in the group."""

    def __init__(self, message: str, ranks: list[int]) -> None:
        super().__init__(message)
        self.ranks = ranks


def fresh_store(store: "dist.Store", rank: int, size: int, timeout: timedelta) -> "dist.Store":
    """A collective through the store alone. It returns once all ranks have called it.

    Each rank draws a token. The first rank's becomes the prefix, and each other rank gets it under a key that
    is named by its own, so it cannot read an answer that was meant for an earlier process.
    """
    store, token = dist.PrefixStore("ddpfix", store), uuid.uuid4().hex
    if rank == 0:
        prefix, missing = token, _answer_others(store, token, size, timeout)
        store.set(f"{prefix}/missing", " ".join(map(str, [size, *missing])))
    else:
        try:
            store.set(f"token/{rank}", token)
            store.wait([f"prefix/{token}"], timeout)
            prefix = store.get(f"prefix/{token}").decode()
            store.set(f"{prefix}/ready/{rank}", "yes")
            store.wait([f"{prefix}/missing"], timeout + _VERDICT_DELAY)
            missing = list(map(int, store.get(f"{prefix}/missing").split()[1:]))
        except RuntimeError:
            missing = [0]
    if missing:
        raise RanksMissing(
            f"ddpfix: {ranks_phrase(missing)} did not come to make the process group.", missing
        )
    return dist.PrefixStore(prefix, store)


def _answer_others(store: "dist.Store", prefix: str, size: int, timeout: timedelta) -> list[int]:
    """Returns the ranks that did not come. It polls, since a token may be an earlier process's."""
    deadline, pause = time.monotonic() + timeout.total_seconds(), _FIRST_PAUSE_SECONDS
    missing = list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"{prefix}/ready/{rank}"])]:
        if time.monotonic() > deadline:
            break
        for rank in missing:
            if store.check([f"token/{rank}"]):
                store.set(f"prefix/{store.get(f'token/{rank}').decode()}", prefix)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return missing
