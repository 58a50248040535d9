"""What a rank tells the others about one model when backward ends."""

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from .buffers import BufferDigest
from .usage import Usage


class GradKind(IntEnum):
    """What a rank has for one parameter. Where ranks differ, the highest value decides how it is sent."""

    ABSENT = 0
    SPARSE = 1
    DENSE = 2
    LATE = 3  # it became ready after its bucket was launched


class NoUsage(Enum):
    """Why a status holds no `Usage`."""

    UNCHANGED = 0  # it would repeat the last one, and leaving it out keeps the message small
    NOT_REACHED = 1  # this rank's backward pass did not reach the model, or reached it under `no_sync`


class Status(NamedTuple):
    """One model on one rank. Every rank gets every status, and so takes the same decisions."""

    gradients: bytes  # the `GradKind` of each parameter
    buffers: BufferDigest
    calls: int  # since the last exchange, validation included
    usage: Usage | NoUsage
    batches: tuple[int, ...]  # see `BatchCounts`
    digest: tuple[int, int] | None  # on some steps: a step, and the digest of the model at that step
    is_captured: bool  # a CUDA graph records this step


def gradients_on_any_rank(statuses: Sequence[Status]) -> bytes:
    """The highest `GradKind` of each parameter."""
    distinct = {status.gradients for status in statuses}
    return distinct.pop() if len(distinct) == 1 else bytes(map(max, *distinct))
