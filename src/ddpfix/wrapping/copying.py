"""What pickle, copy and TorchScript get in place of a prepared model."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from ..stack import CallStack
from ..utils.subclassing import plain_of, set_class
from .handler import Handlers
from .views import plain_view

_PROCESS_PICKLER = "multiprocessing.reduction"


def copying_overrides(plain: Any, handlers: Handlers) -> dict[str, Any]:
    def reduce(model: nn.Module, protocol: int) -> Any:
        """A file gets the plain model. A shallow copy is a clone, and a child process prepares it again."""
        reduced = plain_view(model).__reduce_ex__(protocol)
        caller = next((frame.module for frame in CallStack()), None)
        is_for_file = caller not in (copy.__name__, _PROCESS_PICKLER)
        if is_for_file and (handler := handlers.own(model)) is not None:
            handler.before_saving(model)
        if isinstance(reduced, str) or is_for_file:
            return reduced
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if caller == copy.__name__:
            return _made_as_clone, (type(model), make, arguments), state, items, pairs
        if (handler := handlers.own(model)) is None:
            return reduced
        return make, arguments, (state, handler.recipe(is_copy=False)), items, pairs, _prepare_in_child

    def deep_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
        if hasattr(plain, "__deepcopy__"):
            twin = plain.__deepcopy__(model, memo)
        else:
            twin = copy._reconstruct(model, memo, *plain_view(model).__reduce_ex__(4))  # type: ignore[attr-defined]
        handler = handlers.find(model)
        return twin if handler is None or twin is model else handler.recipe(is_copy=True)(twin)

    def scriptable(model: nn.Module) -> nn.Module:
        if (handler := handlers.own(model)) is not None:
            handler.before_scripting()
        view: Any = plain_view(model)
        return view.__prepare_scriptable__() if hasattr(view, "__prepare_scriptable__") else view

    return {"__reduce_ex__": reduce, "__deepcopy__": deep_copy, "__prepare_scriptable__": scriptable}


def _made_as_clone(hidden: type, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    made = make(*arguments)
    if type(made) is plain_of(hidden):
        set_class(made, hidden)
    return made


def _prepare_in_child(model: nn.Module, sent: tuple[Any, Callable[[nn.Module], nn.Module]]) -> None:
    state, prepare_again = sent
    if state is not None:
        model.__setstate__(state)
    prepare_again(model)
