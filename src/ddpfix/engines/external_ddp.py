"""Supervises a DDP wrapper that somebody else built: a script, Accelerate, Trainer or Lightning."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from ..grad_sync.keywords import Settings
from ..grad_sync.model_state import ModelState, Terms
from ..grad_sync.process_state import supervisor
from ..torch_private import reducer as private
from ..utils.compiling import uncompiled
from ..utils.trees import tensors_in
from .rank_placement import Arguments, Placement, moved_to
from .stock_ddp import is_shell, warn_unsupervised

_ADOPTIONS: "weakref.WeakKeyDictionary[Any, Adoption]" = weakref.WeakKeyDictionary()


def wraps(ddp: Any, model: nn.Module) -> bool:
    return any(vars(module) is vars(model) for module in ddp.module.modules())


def adoption_of(ddp: Any) -> "Adoption | None":
    return _ADOPTIONS.get(ddp)


class Adoption:
    """The wrapper keeps its place, its flags and its `no_sync`. Its reducer makes way for a member."""

    def __init__(self, ddp: Any, terms: Terms, placement: Placement, hindrance: str | None) -> None:
        self.ddp, self._reporter, self._placement = weakref.ref(ddp), terms.reporter, placement
        self.group = ddp.process_group
        self.member: ModelState | None = None
        self._is_in_call = False
        self._origin: torch.device | None = None
        for other in list(_ADOPTIONS.values()):
            if (wrapper := other.ddp()) is not None and (
                wraps(ddp, wrapper.module) or wraps(wrapper, ddp.module)
            ):
                other.release()
        supervisor.evict_from(ddp.module)
        hindrance = hindrance or _hindrance_in(ddp)
        _ADOPTIONS[ddp] = self
        if hindrance is not None:
            warn_unsupervised(terms.reporter, hindrance, "the DDP wrapper runs with its own flags.")
            return
        if ddp.device_ids and ddp.device.index != ddp.device_ids[0]:
            ddp.device = torch.device(ddp.device_type, ddp.device_ids[0])
        if ddp.device_ids:
            placement.move(ddp.module, ddp.device)
        settings = replace(Settings.from_wrapper(ddp), comm_hook=private.comm_hook_of(ddp))
        may_sync = _both_flags(self.ddp, terms.may_sync)
        terms = replace(terms, group=ddp.process_group, settings=settings, may_sync=may_sync)
        self.member = supervisor.enlist(ddp.module, terms)
        private.retire_reducer(ddp)
        ddp.__class__ = _supervised_class(ddp.__class__)

    def is_left_as_it_is(self, ddp: Any) -> bool:
        return self.member is None and _ADOPTIONS.get(ddp) is self

    def release(self) -> None:
        ddp = self.ddp()
        if self.member is not None:
            self.member.close()
            self.member = None
            if ddp is not None:
                ddp.__class__ = type(ddp).__base__
                private.revive_reducer(ddp)
        if ddp is not None and _ADOPTIONS.get(ddp) is self:
            del _ADOPTIONS[ddp]

    def join_call(self, ddp: Any, arguments: Arguments) -> None:
        """The call in which the wrapper was met. It has moved the batch already."""
        if ddp.device_ids and self.member is not None:
            places = [tensor.device for tensor in tensors_in(private.original_arguments(ddp))]
            self._origin = self._placement.foreign_gpu(places, ddp.device)
        self._open_call(arguments)

    def _open_call(self, arguments: Arguments) -> None:
        self._is_in_call = self.member is not None and self.member.open_call(arguments, is_forward=True)

    @uncompiled
    def before_forward(self, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._origin = None
        if ddp.device_ids:
            places = [tensor.device for tensor in tensors_in((args, kwargs))]
            self._origin = self._placement.foreign_gpu(places, ddp.device)
            if any(place != ddp.device for place in places):
                moved_args, moved_kwargs = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
                args, kwargs = moved_args[0], moved_kwargs[0]
        self._open_call((args, kwargs))
        return args, kwargs

    @uncompiled
    def after_forward(self, result: Any) -> Any:
        if self._is_in_call and self.member is not None:
            self.member.close_call(result)
        return moved_to(self._origin, result)

    def use_comm_hook(self, ddp: Any) -> None:
        hook = private.comm_hook_of(ddp)
        if hook is not None and private.steps_an_optimizer(hook[1]):
            self.release()
            _ADOPTIONS[ddp] = self
            warn_unsupervised(self._reporter, "an optimizer runs in backward", "the wrapper runs as it did.")
        elif self.member is not None:
            self.member.terms.settings.comm_hook = hook
            self.member.reduction.spoil()


def _hindrance_in(ddp: Any) -> str | None:
    if is_shell(ddp.module):
        return "the prepared model around this one is unsupervised"
    if private.is_joining(ddp):
        return "Join began before ddpfix met the wrapper, which ddpfix.prepare(wrapper) would have avoided"
    feature = private.feature_tied_to_own_reducer(ddp)
    return feature and f"the wrapper uses {feature}"


def _both_flags(wrapper: Callable[[], Any], model_may_sync: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: getattr(wrapper(), "require_backward_grad_sync", True) and model_may_sync()


@cache
def _supervised_class(plain: Any) -> type:
    def before_forward(self: Any, /, *args: Any, **kwargs: Any) -> Arguments:
        return _ADOPTIONS[self].before_forward(self, args, kwargs)

    def after_forward(self: Any, result: Any) -> Any:
        return _ADOPTIONS[self].after_forward(result)

    def join_hook(self: Any, **settings: Any) -> Any:
        member = _ADOPTIONS[self].member
        assert member is not None
        return supervisor.shadow(member, self, **settings)

    def register_comm_hook(self: Any, state: object, hook: Any) -> None:
        plain.register_comm_hook(self, state, hook)
        _ADOPTIONS[self].use_comm_hook(self)

    def reduce(self: Any, protocol: int) -> Any:
        return object.__new__, (plain,), self.__getstate__()

    methods = {
        private.PRE_FORWARD: uncompiled(before_forward),
        private.POST_FORWARD: uncompiled(after_forward),
        "join_hook": join_hook,
        "register_comm_hook": register_comm_hook,
        "__reduce_ex__": reduce,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
    }
    return type(plain)(plain.__name__, (plain,), methods)
