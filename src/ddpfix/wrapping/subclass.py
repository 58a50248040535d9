"""The class of a prepared model: a hidden subclass that holds its handler, so the instance stays as it was.

See [Note: Hidden subclasses]. Models of one class share the subclass, since `torch.func.stack_module_state`
compares their types with `is`. Objects that are not prepared can have it too: the replicas that someone
else's DataParallel makes, and clones that a script makes from `type(model)` or with `copy.copy`.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..torch_private.modules import CALL, REPLICATE, children_of, is_dynamo_asking
from ..utils.exiting import is_exiting
from ..utils.subclassing import class_member, hidden_subclass, override_of, plain_of, set_class
from .copying import copying_overrides
from .handler import Handler, Handlers
from .methods import computing_methods
from .own_frames import skip_own_frames
from .routing import ROUTER, Router, call_plain, is_method, router_of
from .views import plain_view

# By the id of the plain class, which the value keeps alive, and the other arguments of `Router`.
_CLASSES: "weakref.WeakValueDictionary[tuple[object, ...], type]" = weakref.WeakValueDictionary()


def handler_of(model: nn.Module) -> Any:
    """None unless this very object is prepared."""
    router = router_of(model)
    return None if router is None else router.handlers.own(model)


def plain_class(model: object) -> type:
    router = router_of(model)
    return type(model) if router is None else router.plain


def wrap(model: nn.Module, handler: Handler, plain: type | None = None) -> None:
    """Call it again when `handler.is_passive()` changes."""
    skip_own_frames()
    plain = plain_of(type(model) if plain is None else plain)
    is_scripted = isinstance(model, torch.jit.ScriptModule)  # its methods are not on its class
    names = () if is_scripted else ("forward", *computing_methods(model, plain))
    routed = frozenset(name for name in names if is_method(class_member(plain, name)))
    settings = routed, handler.is_passive()
    key = id(plain), *settings
    if (hidden := _CLASSES.get(key)) is None:
        hidden = _CLASSES[key] = _new_class(Router(plain, *settings), is_scripted)
    router: Router = override_of(hidden, ROUTER)
    for route in router.routes.values():
        route.follow_class()
    _switch_class(model, hidden)
    router.handlers.add(model, handler)


def unwrap(model: nn.Module) -> None:
    _switch_class(model, plain_class(model))


def _switch_class(model: nn.Module, new: type) -> None:
    router = router_of(model)
    set_class(model, new)
    if router is not None:
        router.handlers.discard(model)


def _new_class(router: Router, is_scripted: bool) -> type:
    plain, handlers = router.plain, router.handlers
    overrides = {
        ROUTER: router,
        **{name: _on_view(plain, name) for name in router.on_view_if_compiled},
        **{name: route.function for name, route in router.routes.items()},
        CALL: router.call_override(is_scripted=is_scripted),
        **_wrapper_overrides(plain, handlers),
        **_class_overrides(plain, handlers),
        **copying_overrides(plain, handlers),
    }
    return hidden_subclass(plain, {plain: overrides})


def _on_view(plain: type, name: str) -> object:
    """Overrides a member that needs the plain class, and that is not sent to the handler."""
    member = class_member(plain, name)
    if isinstance(member, property):
        return property(
            lambda model: getattr(plain_view(model), name),
            lambda model, value: object.__setattr__(plain_view(model), name, value),
            lambda model: object.__delattr__(plain_view(model), name),
        )

    @functools.wraps(getattr(member, "__func__", member))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_plain(self, name, args, kwargs)

    return method


def _wrapper_overrides(plain: Any, handlers: Handlers) -> dict[str, Any]:
    """For a script that was written for a stock wrapper, or that puts one around the model."""
    exiting = is_exiting

    def replicate(self: nn.Module) -> nn.Module:
        replica = getattr(plain, REPLICATE)(self)
        if (handler := handlers.find(self)) is not None:
            handler.replicated(self, replica)
        return replica

    def missing_attribute(self: nn.Module, name: str) -> Any:
        # Not `self`, which would send recursive unwrapping into a loop.
        if name == "module" and not exiting() and not _has_own_attribute(self, name):
            return plain_view(self)
        try:
            return plain.__getattr__(self, name)
        except AttributeError as error:
            if exiting() or torch.compiler.is_dynamo_compiling() or (handler := handlers.find(self)) is None:
                raise
            try:
                return handler.attribute(name)
            except AttributeError:
                raise error from None

    @functools.wraps(plain.load_state_dict)
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return plain.load_state_dict(self, _without_prefix(self, state_dict), *args, **kwargs)

    return {REPLICATE: replicate, "__getattr__": missing_attribute, "load_state_dict": load_state_dict}


def _class_overrides(plain: Any, handlers: Handlers) -> dict[str, Any]:
    assign_class, exiting = set_class, is_exiting

    def get_class(self: nn.Module) -> type:
        # torch.compile finds a method through `__class__`, and guards it through `type`. They must agree.
        return type(self) if not exiting() and is_dynamo_asking() else plain

    def change_class(self: nn.Module, kind: type) -> None:
        if (handler := handlers.own(self)) is not None:  # parametrize and FSDP subclass it in place, too
            wrap(self, handler, kind)
        else:
            set_class(self, kind)

    def finalize(self: nn.Module) -> None:
        assign_class(self, plain)
        plain.__del__(self)

    overrides: dict[str, Any] = {"__class__": property(get_class, change_class)}
    return overrides | {"__del__": finalize} if hasattr(plain, "__del__") else overrides


def _has_own_attribute(model: nn.Module, name: str) -> bool:
    """Without the plain class's own `__getattr__`, which may forward to a child that is prepared too."""
    try:
        nn.Module.__getattr__(model, name)
    except AttributeError:
        return False
    return True


def _without_prefix(model: nn.Module, state: Any) -> Any:
    """A state dict saved from a stock wrapper, under the model's own keys."""
    if not isinstance(state, Mapping) or not state or "module" in children_of(model):
        return state
    if not all(isinstance(key, str) and key.startswith("module.") for key in state):
        return state
    stripped: Any = OrderedDict((key.removeprefix("module."), value) for key, value in state.items())
    if metadata := getattr(state, "_metadata", None):
        stripped._metadata = {key.partition(".")[2]: value for key, value in metadata.items() if key}
    return _without_prefix(model, stripped)
