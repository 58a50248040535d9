"""The class of a prepared model. All of ddpfix's state is on it, so the instance stays as it was."""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, Protocol

import torch
from torch import nn

from ..stack import CallStack
from ..torch_private.modules import CALL, IS_REPLICA, REPLICATE, children_of
from ..utils.subclassing import hidden_subclass, set_class
from .methods import computing_methods

_HANDLER = "_ddpfix_handler"
_PROCESS_PICKLER = "multiprocessing.reduction"


class Handler(Protocol):
    """What the wrapper needs of a session."""

    model: Callable[[], nn.Module | None]

    def is_passive(self) -> bool:
        """Whether calls need nothing from ddpfix, so that a compiler may trace past it."""

    def call(self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def replicated(self, model: nn.Module, replica: nn.Module) -> None: ...
    def before_scripting(self) -> None: ...
    def attribute(self, name: str) -> Any: ...
    def recipe(self, *, is_copy: bool) -> Callable[[nn.Module], nn.Module]: ...


def handler_of(model: nn.Module) -> Any:
    handler = vars(type(model)).get(_HANDLER)
    return handler if handler is not None and handler.model() is model else None


def plain_class(model: object) -> type:
    kind = type(model)
    return kind.__bases__[1] if _HANDLER in vars(kind) else kind


def call_plain(model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method as the user wrote it, past the session."""
    return getattr(plain_class(model), name)(model, *args, **kwargs)


def wrap(model: nn.Module, handler: Handler, plain: type | None = None) -> None:
    plain = plain or type(model)
    is_scripted = isinstance(model, torch.jit.ScriptModule)  # its methods are not on its class
    routed = () if is_scripted else ("forward", *computing_methods(model, plain))
    namespace = {
        _HANDLER: handler,
        **_overrides(plain, handler),
        **{name: _routed(plain, name, handler) for name in routed},
    }
    set_class(model, hidden_subclass(plain, (plain,), namespace))


def unwrap(model: nn.Module) -> None:
    set_class(model, plain_class(model))


def _routed(plain: type, name: str, handler: Handler) -> Callable[..., Any]:
    @functools.wraps(getattr(plain, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and handler.is_passive():
            return getattr(plain, name)(self, *args, **kwargs)
        return handler.call(self, name, args, kwargs)

    return method


def _overrides(plain: Any, handler: Handler) -> dict[str, Any]:
    plain_call = getattr(plain, CALL)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A `forward` on the instance hides ours, and a replica's hooks need repairs before they run.
        if "forward" in self.__dict__ or IS_REPLICA in self.__dict__:
            return handler.call(self, CALL, args, kwargs)
        return plain_call(self, *args, **kwargs)

    def replicate(self: nn.Module) -> nn.Module:
        replica = getattr(plain, REPLICATE)(self)
        handler.replicated(self, replica)
        return replica

    def missing_attribute(self: nn.Module, name: str) -> Any:
        if name == "module" and name not in children_of(self) and not _has_plainly(self, name):
            return _plain_view(self)
        try:
            return plain.__getattr__(self, name)
        except AttributeError as error:
            try:
                return handler.attribute(name)
            except AttributeError:
                raise error from None

    @functools.wraps(plain.load_state_dict)
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return plain.load_state_dict(self, _without_prefix(self, state_dict), *args, **kwargs)

    @functools.wraps(plain.__init__)
    def initialise(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if self is not handler.model():  # type(model)(...) makes a new model, which nobody prepared
            unwrap(self)
        plain.__init__(self, *args, **kwargs)

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        if hasattr(plain, "__deepcopy__"):
            twin = plain.__deepcopy__(self, memo)
        else:
            twin = copy._reconstruct(self, memo, *_plain_view(self).__reduce_ex__(4))  # type: ignore[attr-defined]
        return handler.recipe(is_copy=True)(twin)

    def change_class(self: nn.Module, kind: type) -> None:
        if self is handler.model():  # parametrize and FSDP subclass the model in place, too
            wrap(self, handler, kind.__bases__[1] if _HANDLER in vars(kind) else kind)
        else:
            set_class(self, kind)

    return {
        CALL: call,
        REPLICATE: replicate,
        "__getattr__": missing_attribute,
        "load_state_dict": load_state_dict,
        "__init__": initialise,
        "__deepcopy__": deep_copy,
        "__reduce_ex__": _reduce,
        "__prepare_scriptable__": _scriptable,
        "__class__": property(lambda self: plain, change_class),
    }


def _reduce(model: nn.Module, protocol: int) -> Any:
    """A file gets the plain model. A child of `mp.spawn` would exchange nothing with that."""
    reduced = _plain_view(model).__reduce_ex__(protocol)
    handler = handler_of(model)
    if handler is None or not any(frame.module == _PROCESS_PICKLER for frame in islice(CallStack(), 1)):
        return reduced
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, (state, handler.recipe(is_copy=False)), items, pairs, _arrive


def _scriptable(model: nn.Module) -> nn.Module:
    if (handler := handler_of(model)) is not None:
        handler.before_scripting()
    view: Any = _plain_view(model)
    return view.__prepare_scriptable__() if hasattr(view, "__prepare_scriptable__") else view


def _has_plainly(model: nn.Module, name: str) -> bool:
    """Without the plain class's own `__getattr__`, which may forward to a child that is prepared too."""
    try:
        nn.Module.__getattr__(model, name)
    except AttributeError:
        return False
    return True


def _plain_view(model: nn.Module) -> nn.Module:
    """The same model under its plain class. `model` itself would send recursive unwrapping into a loop."""
    view: nn.Module = object.__new__(plain_class(model))
    object.__setattr__(view, "__dict__", model.__dict__)
    # `model = model.module` must not end the session while the view still trains.
    weakref.finalize(view, id, model).atexit = False
    return view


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


def _arrive(model: nn.Module, sent: tuple[Any, Callable[[nn.Module], nn.Module]]) -> None:
    state, prepare_again = sent
    if state is not None:
        model.__setstate__(state)
    prepare_again(model)
