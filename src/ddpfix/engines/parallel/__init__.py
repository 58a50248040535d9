"""Data parallelism in one process, on torch's own replicas and threads.

Start at `engine.py`. `foreign.py` repairs the replicas of someone else's DataParallel.
"""

from .engine import ParallelEngine
from .foreign import ForeignReplicas
from .rules import RULES, SAFEGUARDS

__all__ = ["RULES", "SAFEGUARDS", "ForeignReplicas", "ParallelEngine"]
