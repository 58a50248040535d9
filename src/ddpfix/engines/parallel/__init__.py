"""Data parallelism in one process, on torch's own replicas and threads.

Start at `engine.py`. `foreign.py` repairs the replicas of someone else's DataParallel.
"""

from .engine import ParallelEngine
from .foreign import SEAT, ForeignReplicas
from .placement import Placement, with_inputs_on
from .rules import RULES, SAFEGUARDS
from .running import is_in_replica

__all__ = [
    "RULES",
    "SAFEGUARDS",
    "SEAT",
    "ForeignReplicas",
    "ParallelEngine",
    "Placement",
    "is_in_replica",
    "with_inputs_on",
]
