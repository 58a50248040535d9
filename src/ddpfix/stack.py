"""The one place outside `reporting/` that walks the Python stack."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .reporting import Location


class Frame:
    """One running function that is not ddpfix's."""

    __slots__ = ("_frame", "code", "module")

    def __init__(self, frame: FrameType, module: str) -> None:
        self._frame, self.code, self.module = frame, frame.f_code, module

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, self._frame.f_lineno)

    @property
    def globals(self) -> dict[str, Any]:
        return self._frame.f_globals

    def variable(self, name: str) -> Any:
        """A local variable, or None. This keeps all the frame's locals alive, so do not read the script's."""
        return self._frame.f_locals.get(name)

    def arguments(self) -> list[Any]:
        """The present values of the function's parameters, with `*args` and `**kwargs` as one each."""
        code, variables = self.code, self._frame.f_locals
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
        return [variables.get(name) for name in names]

    def first_argument(self) -> Any:
        return self.variable(self.code.co_varnames[0]) if self.code.co_argcount else None


class CallStack:
    """The functions that are running in this thread, innermost first.

    The stack is walked at the first question and never again, so ask in the thread that made this object,
    before the function that made it returns. ddpfix's own frames are left out. If this object is passed
    down to the function that asks, call `release` afterwards: the frames in between form a cycle with it.
    """

    def __init__(self) -> None:
        self._frames: list[Frame] | None = None
        self._depths: dict[int, int] = {}  # by the id of a code object of ddpfix's: the frames it encloses

    def __iter__(self) -> Iterator[Frame]:
        if self._frames is None:
            self._frames = []
            frame = sys._getframe().f_back
            while frame is not None:
                module = str(frame.f_globals.get("__name__"))
                if module.startswith("ddpfix."):
                    self._depths.setdefault(id(frame.f_code), len(self._frames))
                else:
                    self._frames.append(Frame(frame, module))
                frame = frame.f_back
        return iter(self._frames)

    def release(self) -> None:
        self._frames = []

    def in_modules(self, *prefixes: str) -> list[Frame]:
        """The frames of Python modules whose names start with one of `prefixes`."""
        return [frame for frame in self if frame.module.startswith(prefixes)]

    def inside(self, code: CodeType) -> list[Frame] | None:
        """The frames that the innermost run of a function of ddpfix's encloses. None if it is not running."""
        frames = list(self)
        return frames[: self._depths[id(code)]] if id(code) in self._depths else None
