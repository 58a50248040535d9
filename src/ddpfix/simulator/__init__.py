"""CUDA devices simulated on the CPU.

A simulated GPU tensor is a plain CPU tensor whose storage carries a tag (`tags`). One
`TorchFunctionMode` (`mode`) reports the tag as the device, applies CUDA's rules to the operands and
tags the results (`handlers`). Below torch's Python code, only the primitives that need a driver are
replaced (`stand_ins`), so torch's own DataParallel and DDP run on top.
"""

from .requirements import OLDEST_TORCH, why_unavailable
from .rounding import batch_dependent_rounding
from .session import simulate
from .work import count_work

__all__ = ["OLDEST_TORCH", "batch_dependent_rounding", "count_work", "simulate", "why_unavailable"]
