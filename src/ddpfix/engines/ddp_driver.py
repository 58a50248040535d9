"""Who exchanges one model's gradients: nobody yet, a member of ours, an adopted wrapper, or stock DDP."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..comm import launcher
from ..grad_sync.keywords import Settings, chosen_group, is_group
from ..grad_sync.model_state import ModelState, Terms
from ..grad_sync.process_state import supervisor
from ..options import Options
from ..reporting import Layout, Reporter
from ..unsupported import Unsupported, find_unsupported
from ..utils.devices import device_of
from ..utils.hooks import HookSet
from . import stock_ddp as stock
from .external_ddp import Adoption, adoption_of
from .rank_placement import Placement

SYNC_FLAG = "require_backward_grad_sync"
# In the order of `prepare`, which is the same on every rank. A copy may exist on one rank only.
_ORIGINALS: "weakref.WeakKeyDictionary[Driver, None]" = weakref.WeakKeyDictionary()


class Driver:
    def __init__(self, model: nn.Module, options: Options, reporter: Reporter) -> None:
        self.model = weakref.ref(model)
        self.settings = Settings.from_keywords(options.ddp_kwargs)
        self.placement = Placement(options, reporter)
        self.child_hooks, self.gradient_hooks = HookSet(), HookSet()
        self.adoption: Adoption | None = None
        self.stock: stock.StockDDP | None = None
        self.is_closed = self.has_started = False
        self._options, self._reporter = options, reporter
        self._member: ModelState | None = None
        self._has_had_group = False
        self.layout: Layout | None = None

    def live_model(self) -> nn.Module:
        model = self.model()
        assert model is not None, "the engine outlived its model"
        return model

    def announce_as_original(self) -> None:
        _ORIGINALS[self] = None

    @property
    def member(self) -> ModelState | None:
        member = self._member if self.adoption is None else self.adoption.member
        is_working = member is not None and not member.is_closed and member.root() is not None
        return member if member is not None and is_working and launcher.is_alive(member.terms.group) else None

    def is_adopted(self) -> bool:
        if self.adoption is None:
            return False
        # A member outlives its wrapper, since the ranks collect garbage at different times.
        ddp = self.adoption.ddp()
        return self.member is not None or (ddp is not None and self.adoption.is_left_as_it_is(ddp))

    def has_ranks(self) -> bool:
        group = chosen_group(self._options.ddp_kwargs)
        if group is not None:
            return is_group(group) and launcher.is_alive(group) and group.size() > 1
        # Once the script has destroyed its group, what follows is one process's own work.
        return launcher.has_several_ranks() and (launcher.has_group() or not self._has_had_group)

    def group(self) -> Any:
        """Creates the default group if there is none."""
        if self.adoption is not None and self.is_adopted():
            return self.adoption.group
        group = chosen_group(self._options.ddp_kwargs)
        if group is None:
            group = launcher.default_group(device_of(self.live_model()))
        self._has_had_group = True
        return group

    def broadcast_at_once(self) -> None:
        """As DDP's constructor does, where there is a group that can send the weights."""
        device = device_of(self.live_model())
        if launcher.has_group() and device is not None and launcher.can_send_from(device, self.group()):
            if stock.hindrance(self._options) is None:
                supervisor.align(self._enlist())
            elif self.settings.broadcasts_weights:
                stock.broadcast_weights(self.live_model(), self.group())

    def start(self) -> None:
        """Frameworks shard after `prepare`, so this may close the driver instead."""
        if self.is_adopted() or (self.has_started and (self.member or self._stock_is_alive())):
            return
        if self.is_obstructed():
            return
        if self.adoption is not None or self.stock is not None:
            self._stop()
        model, group = self.live_model(), self.group()
        device = device_of(model) or torch.device("cpu")
        launcher.check_can_send_from(device, group)
        self.placement.notice_idle_gpus(device)
        if (reason := stock.hindrance(self._options)) is not None:
            self._start_stock(model, reason)
        else:
            # The other models join now: one rank may reach them through a branch that another skips.
            for driver in [*_ORIGINALS, self]:
                if driver is self or driver._can_join(group, device):
                    driver._enlist()
        self.has_started = True
        self.child_hooks.remove()
        self.describe(group)

    def adopt(self, ddp: Any) -> None:
        if self.adoption is not None and self.adoption is adoption_of(ddp):
            return
        self._stop()
        hindrance = stock.hindrance(self._options)
        self.adoption = adoption_of(ddp) or Adoption(
            ddp, self._terms(ddp.process_group), self.placement, hindrance
        )
        self._has_had_group = True
        self.describe(ddp.process_group)
        if ddp.find_unused_parameters and self.member is not None:
            self._note_replaced_search()

    def close(self) -> None:
        self.is_closed = True
        _ORIGINALS.pop(self, None)
        self._stop()

    def is_obstructed(self) -> bool:
        unsupported = None if self.is_closed else find_unsupported(self.live_model())
        if unsupported is not None and not unsupported.is_whole:
            self._step_aside(unsupported)
        return self.is_closed

    def describe(self, group: Any = None) -> None:
        devices = launcher.description(group, device_of(self.live_model()))
        self.layout = Layout("DistributedDataParallel", devices)

    def _start_stock(self, model: nn.Module, reason: str) -> None:
        keywords = stock.stock_keywords(self._reporter.ddp_kwargs, self._options.ddp_kwargs)
        stock.warn_unsupervised(self._reporter, reason, f"DistributedDataParallel runs with {keywords}.")
        self.gradient_hooks.remove()
        self.stock = stock.StockDDP(model, keywords, partial(may_sync, self.model))
        if self.settings.comm_hook is not None:
            self.stock.ddp.register_comm_hook(*self.settings.comm_hook)

    def _stock_is_alive(self) -> bool:
        return self.stock is not None and launcher.is_alive(self.stock.ddp.process_group)

    def _can_join(self, group: Any, device: torch.device) -> bool:
        model = self.model()
        if model is None or self.adoption is not None or self.member is not None or not self.has_ranks():
            return False
        is_alike = self.group() is group and device_of(model) == device
        return is_alike and stock.hindrance(self._options) is None and find_unsupported(model) is None

    def _enlist(self) -> ModelState:
        member = self.member
        if member is None:
            self.gradient_hooks.remove()
            member = self._member = supervisor.enlist(self.live_model(), self._terms(self.group()))
            if self._options.ddp_kwargs.get("find_unused_parameters"):
                self._note_replaced_search()
        return member

    def _stop(self) -> None:
        self.child_hooks.remove()
        self.gradient_hooks.remove()
        if self._member is not None:
            self._member.close()
        if self.adoption is not None:
            self.adoption.release()
        self._member = self.adoption = self.stock = None
        self.has_started = False

    def _step_aside(self, unsupported: Unsupported) -> None:
        self.close()
        self.layout = Layout(devices="")
        self._reporter.add(unsupported.finding())

    def _terms(self, group: Any) -> Terms:
        flag = partial(may_sync, self.model)
        return Terms(group, self.settings, self._reporter, self._options.skip, flag, self._step_aside)

    def _note_replaced_search(self) -> None:
        self._reporter.note("find_unused_parameters=True was replaced by supervision, which needs no search.")


def may_sync(model: Callable[[], nn.Module | None]) -> bool:
    """The flag is kept on the model, since Accelerate and Lightning write it there too."""
    return bool(getattr(model(), "__dict__", {}).get(SYNC_FLAG, True))
