"""What an integration is."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ..reporting import Reporter, Rule
from ..stack import CallStack


@dataclass(frozen=True)
class Limitation:
    """Why ddpfix can neither patch nor replicate a model."""

    reason: str  # it completes "The model ..."
    is_whole: bool = False  # each rank holds all of the model on one device, so DDP still applies


class ForwardObserver(Protocol):
    """Watches the calls of one prepared model on a rank or under someone else's DataParallel."""

    def on_replicate(self, caller: CallStack) -> None:
        """In the caller's thread. A replica's thread does not show who called."""

    def around_forward(self, kwargs: dict[str, Any], caller: CallStack) -> AbstractContextManager[None]: ...


class Integration:
    """One framework. It holds no state and never imports the framework, which may not be installed.

    Every member is optional: the defaults say that the framework has nothing to add.
    """

    # Findings of its own, and the names that `skip=` takes.
    rules: tuple[Rule, ...] = ()
    safeguards: tuple[str, ...] = ()
    # Its top-level packages. Their code is large and keeps no state of a model's, so it is read only in part.
    packages: tuple[str, ...] = ()
    # The Python modules, by prefix, that put a model on its devices themselves before they call it.
    placing_modules: tuple[str, ...] = ()
    # The Python modules, by prefix, whose objects may hold the model but must never be copied for a replica.
    shared_modules: tuple[str, ...] = ()

    def has_placed(self, model: nn.Module, caller: CallStack) -> bool:
        """Whether the framework chose one device for the model, so that ddpfix should use no others.

        By default: whether one of its objects that holds the model is among the callers.
        """
        owners = {
            id(each): each
            for frame in caller.in_modules(*self.placing_modules)
            if (each := frame.variable("self")) is not None
        }
        held = (
            each for owner in owners.values() for each in (owner, *getattr(owner, "__dict__", {}).values())
        )
        modules = (each for each in held if issubclass(type(each), nn.Module))
        return any(vars(part) is vars(model) for module in modules for part in module.modules())

    def wrapped_child(self, module: nn.Module) -> str | None:
        """If `module` is one of the framework's wrappers: the name of the child that it wraps."""
        return None

    def model_limitation(self, model: nn.Module, caller: CallStack) -> Limitation | None:
        return None

    def module_limitation(self, module: nn.Module) -> Limitation | None:
        return None

    def tensor_limitation(self, tensor: torch.Tensor) -> Limitation | None:
        return None

    def observer(self, reporter: Reporter, skip: Collection[str]) -> ForwardObserver | None:
        """A new one for each prepared model."""
        return None
