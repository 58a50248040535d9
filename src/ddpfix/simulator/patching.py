"""Replacing attributes, and putting them back."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Original = Callable[..., Any]  # the function that `MonkeyPatches.wrap` replaced

_ABSENT = object()


class MonkeyPatches(ExitStack):
    """Replaces attributes for one block. When it ends, they are restored in reverse order."""

    def set(self, owner: object, name: str, value: object) -> None:
        # vars() gives a descriptor as it is, and tells an inherited attribute from the owner's own.
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if previous is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, previous)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method by `wrapper`, which gets the original as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, replacement)

    def enter_in_new_threads(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """Run each new thread inside `context()`. Modes are per thread, and each replica has a thread."""

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            # The patch made first wraps `run` last, so the contexts nest in the order that they were made.
            run, had_own_run = thread.run, "run" in vars(thread)

            def run_in_context() -> None:
                if had_own_run:
                    vars(thread)["run"] = run
                else:
                    del vars(thread)["run"]
                with context():
                    run()

            vars(thread)["run"] = run_in_context
            original(thread)

        self.wrap(threading.Thread, "start", start)
