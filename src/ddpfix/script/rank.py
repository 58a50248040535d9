"""`rank`: which process this is."""

import torch
import torch.distributed as dist

from ..comm import launcher


def rank() -> int:
    """This process's rank, or 0 if it is alone. It works before any group exists, and creates none."""
    if launcher.has_group():
        return dist.get_rank()
    if not launcher.has_several_ranks():
        return 0
    if (number := launcher.number("RANK")) is not None:
        return number
    # Lightning's own launcher gives only the machine's number, and the rank on that machine.
    machine = launcher.number("NODE_RANK") or 0
    per_machine = launcher.number("LOCAL_WORLD_SIZE") or max(torch.cuda.device_count(), 1)
    return machine * per_machine + (launcher.number("LOCAL_RANK") or 0)
