"""Calls back when the outermost backward pass ends, and tells whether that pass has raised instead.

[Note: Threads of backward]
Autograd runs each device's nodes in a thread of that device, and the CPU's in the caller's. So the hooks of
one pass may run at the same time, and a pass ends in whichever thread had its last node.

1. Every hook that changes the state of the exchange holds `HOOK_LOCK`. It cannot wait for another hook.
2. A bucket is launched only from the hook of a parameter on its own device. That thread is the only one that
   writes the bucket's gradients, so none changes while it is copied.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from ..torch_private import reducer as private
from ..utils.compiling import uncompiled

HOOK_LOCK = threading.RLock()


def run_in_backward(function: Callable[[torch.Tensor], None]) -> None:
    """Call it inside a backward pass that does nothing else, and that ends at once."""
    with torch.inference_mode(False):
        seed = torch.ones((), device="cpu", requires_grad=True)  # a zero would pass for an empty batch
        seed.register_hook(function)
        seed.backward()


class BackwardPass:
    """One outermost backward pass. It is made in a hook, which may be running in a nested pass.

    A reentrant checkpoint runs a backward pass of its own inside a node of the enclosing one, and a final
    callback can only be queued on the pass that is running. So when a nested pass ends, hooks on the nodes
    that come next queue the callback again, this time on the enclosing pass.
    """

    def __init__(self, on_end: Callable[[], None], enclosing: Sequence[Node] = ()) -> None:
        """`enclosing`: a live list of the nodes, in any thread, that are running a nested pass."""
        self._on_end, self._enclosing = on_end, enclosing
        self._requeue_hooks: list[RemovableHandle] = []  # only between a nested pass and those nodes
        self._queue()

    def is_running(self) -> bool:
        """False if the pass raised."""
        if not self._requeue_hooks:
            return self._queued() is not None
        if not private.is_in_backward():
            self._remove_requeue_hooks()
            return False
        self._requeue()
        return True

    def _queue(self) -> None:
        # The autograd engine holds the only reference, and drops it uncalled when the pass raises.
        callback = partial(self._final_callback)
        self._queued = weakref.ref(callback)
        private.queue_final_callback(callback)

    @uncompiled
    def _final_callback(self) -> None:
        with HOOK_LOCK:
            # A nested pass may end in another thread than the one that runs the node around it.
            node = private.running_node() or next(iter(self._enclosing), None)
            for following, _ in () if node is None else node.next_functions:
                if following is not None:
                    self._requeue_hooks.append(following.register_prehook(self._requeue))
            if not self._requeue_hooks:
                self._on_end()

    def _requeue(self, gradients: object = None) -> None:
        with HOOK_LOCK:
            if self._requeue_hooks:
                self._remove_requeue_hooks()
                self._queue()

    def _remove_requeue_hooks(self) -> None:
        for handle in self._requeue_hooks:
            handle.remove()
        self._requeue_hooks = []
