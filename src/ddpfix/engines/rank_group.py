"""Which process group a prepared model uses: the one in the user's keywords, or the default one."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..comm import launcher
from ..grad_sync.keywords import chosen_group, is_group
from ..reporting import Layout
from ..torch_private.reducer import on_destroy
from ..utils.devices import device_of


class RankGroup:
    """Looks the group up each time, since a script may make or destroy it at any point."""

    def __init__(self, ddp_kwargs: dict[str, Any]) -> None:
        self._ddp_kwargs = ddp_kwargs
        self._was_used = False
        if is_group(group := chosen_group(ddp_kwargs)):
            on_destroy(group, partial(_forget_group, ddp_kwargs))

    def has_several_ranks(self) -> bool:
        """Also before the default group exists, if the launcher's variables say so."""
        group = chosen_group(self._ddp_kwargs)
        if group is not None:
            return is_group(group) and launcher.is_alive(group) and group.size() > 1
        # Once the script has destroyed its group, what follows is one process's own work.
        return launcher.has_several_ranks() and (not self._was_used or launcher.has_group())

    def get(self, device: torch.device | None) -> dist.ProcessGroup:
        """Creates the default group if there is none, with a backend for `device`."""
        group = chosen_group(self._ddp_kwargs)
        if group is None:
            group = launcher.default_group(device)
        self.record_use()
        return group

    def record_use(self) -> None:
        self._was_used = True


def _forget_group(ddp_kwargs: dict[str, Any]) -> None:
    """A model's keywords must not keep a destroyed group alive. What follows is one process's own work."""
    ddp_kwargs.pop("device_mesh", None)
    ddp_kwargs["process_group"] = dist.GroupMember.NON_GROUP_MEMBER


def layout_of(model: nn.Module, group: dist.ProcessGroup | None) -> Layout:
    return Layout("DistributedDataParallel", launcher.description(group, device_of(model)))
