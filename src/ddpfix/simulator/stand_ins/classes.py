"""Standing in for a C++ class whose constructor takes a device."""

from collections.abc import Callable
from typing import Any

from ..machine import machine


def with_simulated_instances(real: type, simulated: Callable[..., Any]) -> type:
    """A class to put in the place of `real`. Calling it tries `simulated`, which may return None.

    Modules that are imported inside the block may keep it, so afterwards it acts as `real` does.
    """

    class StandIn(type(real)):  # type: ignore[misc]
        """A metaclass that redirects construction and `isinstance`, but not for the user's subclasses."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            instance = simulated(*args, **kwargs) if machine.gpus else None
            return real(*args, **kwargs) if instance is None else instance

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real) if cls is stand_in else super().__instancecheck__(instance)

    stand_in = StandIn(real.__name__, (real,), {"__module__": "torch"})
    return stand_in
