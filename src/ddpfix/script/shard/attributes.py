"""Keeps `loader.sampler.weights` and the like working on a sharded loader."""

from typing import Any, ClassVar


class PassesAttributes:
    """A sampler that wraps another. Public attributes that it lacks are read from that one, and set on it.

    `__init__` has to set the wrapped sampler last, so that the attributes before it stay its own.
    """

    _wrapped: ClassVar[str]  # the attribute that holds it

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._wrapped not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(vars(self)[self._wrapped], name)

    def __setattr__(self, name: str, value: Any) -> None:
        wrapped = vars(self).get(self._wrapped)
        is_own = name.startswith("_") or name in vars(self) or not hasattr(wrapped, name)
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(wrapped, name, value)
