"""Knows when the outermost backward pass ends, and whether it ever will."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ..torch_private import reducer as private
from ..utils.compiling import uncompiled


class Backward:
    """Made from a hook, which may be running in a nested pass (a reentrant checkpoint)."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._hops: list[Any] = []
        self._queue()

    def goes_on(self) -> bool:
        """False if the pass raised."""
        if not self._hops:
            return self._queued() is not None
        if not private.is_in_backward():
            self._drop_hops()
            return False
        self._hop()
        return True

    def _queue(self) -> None:
        # The autograd engine holds the only reference, and drops it uncalled when the pass raises.
        callback = partial(self._task_ended)
        self._queued = weakref.ref(callback)
        private.when_task_ends(callback)

    @uncompiled
    def _task_ended(self) -> None:
        # A callback can only be queued on the running pass. The enclosing one resumes at these nodes.
        node = private.running_node()
        following = [] if node is None else [after for after, _ in node.next_functions if after is not None]
        self._hops = [after.register_prehook(self._hop) for after in following]
        if not following:
            self._on_end()

    def _hop(self, gradients: object = None) -> None:
        if self._hops:
            self._drop_hops()
            self._queue()

    def _drop_hops(self) -> None:
        for handle in self._hops:
            handle.remove()
        self._hops = []
