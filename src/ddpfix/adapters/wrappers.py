"""Subclasses for the DataParallel or DDP that a framework has built around a prepared model."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from ..engines.external_ddp import change_own_class
from ..stack import CallStack
from ..torch_private.modules import children_of
from ..wrapping import inside_wrappers

Forward = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_FORWARDS: weakref.WeakKeyDictionary[nn.Module, Forward] = weakref.WeakKeyDictionary()
_MARK = "_ddpfix_shows_model"


def show_model(wrapper: nn.Module) -> None:
    """Look up on the model whatever the wrapper lacks, as a script that was written for one GPU expects."""
    if not hasattr(type(wrapper), _MARK):
        change_own_class(wrapper, _showing_class)


def replace_forward(wrapper: nn.DataParallel, forward: Forward) -> None:
    """Have `forward(module, args, kwargs)` run in the place of the wrapper's scatter and gather."""
    show_model(wrapper)
    _FORWARDS[wrapper] = forward


def release(wrapper: nn.Module) -> None:
    _FORWARDS.pop(wrapper, None)
    change_own_class(wrapper, lambda kind: kind.__bases__[0] if _MARK in vars(kind) else kind)


def _is_models_attribute(wrapper: nn.Module, name: str) -> bool:
    """Or `model.steps += 1` would read the model's value, and write one that the model never sees."""
    if name.startswith("_") or name in vars(wrapper) or hasattr(type(wrapper), name):
        return False
    model = inside_wrappers(wrapper)[0] if "module" in children_of(wrapper) else None
    if model is None or name == "module" or hasattr(type(model), name) or not hasattr(model, name):
        return False
    # The wrapper's constructor sets its own `device` and `dim`, which a model may have too.
    return not next(iter(CallStack())).module.startswith("torch.nn.parallel.")


@cache
def _showing_class(plain: Any) -> type:
    def get_attribute(self: nn.Module, name: str) -> Any:
        try:
            return plain.__getattr__(self, name)
        except AttributeError:
            if name.startswith("__") or name == "_modules" or "module" not in children_of(self):
                raise
        return getattr(inside_wrappers(self)[0], name)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        if _is_models_attribute(self, name):
            setattr(inside_wrappers(self)[0], name, value)
        else:
            plain.__setattr__(self, name, value)

    def forward(self: nn.DataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if (replacement := _FORWARDS.get(self)) is None:
            return plain.forward(self, *args, **kwargs)
        return replacement(self.module, args, kwargs)

    def reduce_as_plain(self: nn.Module, protocol: int) -> Any:
        state = self.__getstate__() if hasattr(plain, "__getstate__") else vars(self)
        return object.__new__, (plain,), state

    namespace = {
        _MARK: True,
        "__getattr__": get_attribute,
        "__setattr__": set_attribute,
        "__reduce_ex__": reduce_as_plain,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
    }
    if issubclass(plain, nn.DataParallel):
        namespace["forward"] = forward
    return type(plain)(plain.__name__, (plain,), namespace)
