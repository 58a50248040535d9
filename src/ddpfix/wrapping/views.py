"""The same model under its plain class: a second object that shares the model's `__dict__`."""

import weakref

from torch import nn

from ..utils.compiling import uncompiled
from ..utils.subclassing import plain_of, without_finalizer


@uncompiled
def plain_view(model: nn.Module) -> nn.Module:
    """For `model.module`, for pickle and TorchScript, and for methods that must see the plain class."""
    view: nn.Module = without_finalizer(object.__new__(plain_of(type(model))))
    object.__setattr__(view, "__dict__", model.__dict__)
    # The view keeps the model alive: `model = model.module` must not end the session while it still trains.
    weakref.finalize(view, id, model).atexit = False
    return view
