"""Sends the calls of a prepared model's methods to its handler, and from there to the user's code."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..inspection.identity import methods_needing_plain_class
from ..torch_private.dynamo import is_under_compile, with_compilable_frame
from ..torch_private.modules import CALL, IS_REPLICA
from ..utils.compiling import uncompiled
from ..utils.exiting import is_exiting
from ..utils.subclassing import bound_member, class_member, override_of
from .handler import Handlers
from .signatures import copy_signature, function_calling, without_defaults
from .views import plain_view

ROUTER = "_ddpfix_router"

Send = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]


class Router:
    """All the state of one hidden subclass.

    It is the same for each model of that class: torch.compile reuses one model's code for the others.
    """

    def __init__(self, plain: type, routed: frozenset[str], is_passive: bool) -> None:
        self.plain, self.handlers = plain, Handlers()
        # The methods that get the plain view as `self`. The second set includes the first.
        self.on_view = methods_needing_plain_class(plain)
        self.on_view_if_compiled = methods_needing_plain_class(plain, is_compiled=True)
        self._is_passive = is_passive
        self.routes = {name: _Route(self, name) for name in routed}

    def is_traced_past(self) -> bool:
        """Whether torch.compile is on, and may go straight to the user's code."""
        is_passive = self._is_passive and is_under_compile()
        return is_passive and not (dist.is_available() and dist.is_initialized())

    def sender_for(self, model: nn.Module) -> Send:
        handler = self.handlers.find(model)
        return call_plain if handler is None else handler.call

    def call_override(self, *, is_scripted: bool) -> Callable[..., Any]:
        """In place of the method of nn.Module that runs the hooks and `forward`."""
        plain_call, forward, exiting = getattr(self.plain, CALL), self.routes.get("forward"), is_exiting
        is_routed, sender_for = is_scripted or forward is not None, uncompiled(self.sender_for)

        def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if exiting() or self.is_traced_past():
                return plain_call(model, *args, **kwargs)
            if forward is not None and not torch.compiler.is_compiling():
                forward.follow_class()
            # The handler gets the whole call, with its hooks, if `forward` would not lead there, and for a
            # replica, whose hooks need repairs before they run.
            if not is_routed or "forward" in model.__dict__ or IS_REPLICA in model.__dict__:
                return sender_for(model)(model, CALL, args, kwargs)
            return plain_call(model, *args, **kwargs)

        return call


class _Route:
    """Overrides one method of the plain class with `function`, which has the same signature.

    That is a true function, since torch.compile cannot guard any other descriptor in its place. Each call
    looks at the plain class again, so a method that is patched there after `prepare` takes effect.
    """

    def __init__(self, router: Router, name: str) -> None:
        self._plain, self._name = router.plain, name
        self._member = self._code = None
        plain, needs_view, exiting = router.plain, name in router.on_view_if_compiled, is_exiting

        def look_up(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Send, Any, Any]:
            args, kwargs = without_defaults(self.function, args, kwargs)
            self.follow_class()
            return router.sender_for(args[0]), args, kwargs

        look_up_uncompiled = uncompiled(look_up)

        def target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if exiting():
                return getattr(plain, name)(*args, **kwargs)
            if not needs_view and router.is_traced_past():
                method = getattr(plain, name)
                return (method if torch.compiler.is_compiling() else _compilable(method))(*args, **kwargs)
            send, args, kwargs = (look_up_uncompiled if torch.compiler.is_compiling() else look_up)(
                args, kwargs
            )
            return send(args[0], name, args[1:], kwargs)

        self.function = function_calling(target)
        self.follow_class()

    def follow_class(self) -> None:
        """Give `function` the signature of what the plain class has now."""
        member, function = class_member(self._plain, self._name), self.function
        if type(member) is not FunctionType:
            if member is not self._member:
                copy_signature(_as_function(member, self._plain), function)
        elif (
            member is not self._member
            or member.__code__ is not self._code  # a notebook's autoreload changes a function in place
            or member.__defaults__ is not function.__defaults__
            or member.__kwdefaults__ is not function.__kwdefaults__
        ):
            copy_signature(member, function)
        self._member, self._code = member, getattr(member, "__code__", None)


def router_of(model: object) -> Router | None:
    return override_of(type(model), ROUTER)


def call_plain(model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method as the user wrote it, past the session."""
    if is_under_compile():
        return _compilable(_uncompiled_plain_method(model, name, True))(*args, **kwargs)
    return _plain_method(model, name, False)(*args, **kwargs)


def is_method(member: Any) -> bool:
    """Whether it is a function, or a decorator that binds to the instance as a function does."""
    binds = callable(member) and hasattr(type(member), "__get__") and not isinstance(member, staticmethod)
    return binds or isinstance(member, functools.partialmethod)


def _plain_method(model: nn.Module, name: str, is_compiled: bool) -> Callable[..., Any]:
    router = router_of(model)
    if router is None:
        return bound_member(model, name)
    needs_view = name in (router.on_view_if_compiled if is_compiled else router.on_view)
    return bound_member(plain_view(model) if needs_view else model, name, router.plain)


_uncompiled_plain_method = uncompiled(_plain_method)
_compilable = uncompiled(with_compilable_frame)


def _as_function(member: Any, plain: type) -> Any:
    """A function to take the signature from. `inspect.signature` looks through it."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> None: ...

    return functools.wraps(member.__get__(None, plain))(method) if is_method(member) else method
