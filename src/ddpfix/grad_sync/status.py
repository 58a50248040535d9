"""What a rank tells the others about one model when backward ends."""

from typing import NamedTuple

from .buffers import Digests
from .usage import Usage


class Status(NamedTuple):
    gradients: bytes  # the state of each
    buffers: Digests
    calls: int  # since the last exchange, validation included
    took_part: bool  # False where the pass never reached the model
    usage: Usage | None  # None: as before
