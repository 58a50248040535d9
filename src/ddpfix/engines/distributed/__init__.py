"""Data parallelism across processes: torch's own reducer, fed and checked by ddpfix.

Start at `engine.py`. The exchange of gradients is in `team.py`.
"""

from .engine import DistributedEngine
from .interface import DDP_INTERFACE
from .keywords import check_ddp_kwargs
from .rehearsal import rehearse
from .rules import RULES, SAFEGUARDS

__all__ = ["DDP_INTERFACE", "RULES", "SAFEGUARDS", "DistributedEngine", "check_ddp_kwargs", "rehearse"]
