"""Values that the first rank publishes and the others read.

They go through the group's store and not through a collective: the first rank never waits, and any thread may
read a loader.
"""

import contextlib
import pickle
import time
from typing import Any, TypeVar

import torch.distributed as dist

from ...comm import launcher
from ...reporting import calling_line, debug
from ...reporting.locations import shortened
from ...torch_private.reducer import store_of, timeout_of

Value = TypeVar("Value")

_PIECE_BYTES = 4 << 20  # the store refuses a value of more than 8 MB
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 1e-4, 0.01


def from_first_rank(key: str, own: Value) -> Value:
    """The first rank's `own`. Every rank has to ask once for each key."""
    if not launcher.has_group():
        return own
    group = launcher.default_group(None)
    store = store_of(group)
    if group.rank() == 0:
        data = pickle.dumps(own)
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in reversed(list(enumerate(starts))):  # the first piece says that all are there
            value: Any = len(starts).to_bytes(4, "little") + data[start : start + _PIECE_BYTES]
            store.set(f"{key}/{piece}", value)
        return own
    try:
        has_come = _wait_for(store, f"{key}/0", timeout_of(group).total_seconds())
        if has_come:
            return pickle.loads(_read(store, key, readers=group.size() - 1))
    except RuntimeError:  # the first rank hosted the store and has finished, so no rank shares this epoch
        return own
    line = calling_line()
    raise RuntimeError(
        f"ddpfix: rank 0 did not reach this iteration over a loader from ddpfix.shard"
        f"{f' ({shortened(line.file)}:{line.line})' if line else ''}, where rank {group.rank()} waits for "
        "the order of its samples. To look at a batch on one rank only, use the original loader."
    )


def _wait_for(store: "dist.Store", key: str, seconds: float) -> bool:
    """Polls, since `store.wait` would keep other threads from the store."""
    if debug.is_on:
        debug.log(f"store: waiting for rank 0's order of samples ({key})")
    deadline, pause = time.monotonic() + seconds, _FIRST_POLL_SECONDS
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LAST_POLL_SECONDS)
    return True


def _read(store: "dist.Store", key: str, readers: int) -> bytes:
    """The last reader removes the keys."""
    first = store.get(f"{key}/0")
    keys = [f"{key}/{piece}" for piece in range(int.from_bytes(first[:4], "little"))]
    data = b"".join(piece[4:] for piece in (first, *map(store.get, keys[1:])))
    with contextlib.suppress(RuntimeError):
        if store.add(f"{key}/readers", 1) == readers:
            for each in (*keys, f"{key}/readers"):
                store.delete_key(each)
    return data
