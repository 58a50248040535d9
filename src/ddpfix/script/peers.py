"""How a call of the script reaches the same call on the other ranks of the default group."""

import zlib
from typing import TypeVar

import torch
import torch.distributed as dist

from ..comm import launcher
from ..grad_sync.process_state import PROCESS
from ..reporting import calling_line, debug
from ..reporting.locations import shortened
from ..torch_private.reducer import is_in_backward

Content = TypeVar("Content")


def is_alone() -> bool:
    return not launcher.has_several_ranks() or launcher.has_left_group()


class Peers:
    """The ranks, as one call of a public function sees them. Making one creates the group if there is none.

    Its messages travel on the group's host channel, between those of the gradient exchange. Keep it only for
    the length of the call, so that nothing here outlives the group.
    """

    def __init__(self, function: str) -> None:
        debug.configure()  # a script may call this before `prepare`
        self.name, self.function, self.line = function, f"ddpfix.{function}", calling_line()
        self.where = self.function + (f" ({shortened(self.line.file)}:{self.line.line})" if self.line else "")
        self.line_id = zlib.crc32(self.where.encode())
        self.group = launcher.default_group(None)
        self._state = PROCESS.group_state(self.group)
        cpu = torch.device("cpu")
        device = cpu if launcher.can_send_from(cpu, self.group) else self.own_gpu()
        self._channel = self._state.channel_on(device, self.where)
        self.rank, self.size = self._channel.rank, self._channel.size

    def all_gather(self, content: Content, what: str) -> list[Content]:
        """Every rank's `content`. Raises unless all ranks are in the same function, on whichever line."""
        return self._channel.all_gather(content, what, self.where, point=self.function)

    def is_group_idle(self) -> bool:
        """Whether a collective may follow on the group itself, if all ranks say so.

        While backward runs, and after it has raised, the ranks may have launched different numbers of
        buckets. See [Note: Order of collectives].
        """
        return not is_in_backward() and not any(each.reduction.is_in_flight for each in self._state.models)

    def own_gpu(self) -> torch.device:
        """The GPU that this rank sends from. NCCL refuses two ranks on the same one."""
        for model in self._state.models:
            if model.params.device.type == "cuda":
                return model.params.device
        index = torch.cuda.current_device() or launcher.number("LOCAL_RANK")
        return torch.device("cuda", (dist.get_rank() if index is None else index) % torch.cuda.device_count())
