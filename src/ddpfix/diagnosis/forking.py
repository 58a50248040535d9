"""Warns when a process forks after an example's backward pass, since the child cannot train then.

On a machine with an accelerator, the first backward pass starts autograd's threads, even for a model on the
CPU. Few scripts fork later, so the warning waits until one does.
"""

import os

import torch

from ..reporting import Location, Reporter, Rule, calling_line
from ..stack import CallStack

FORK_AFTER_EXAMPLE = Rule(
    name="fork-after-example",
    what="The process forks after ddpfix has run an example, as a notebook launcher does.",
    why="The example's backward pass started autograd's threads and the GPU's driver. Neither survives a "
    "fork, so the new process raises if it calls backward or uses a GPU.",
    example="model = ddpfix.prepare(model, example=batch)\nnotebook_launcher(train, num_processes=2)",
    remedy="Start Python again, and leave the example out, or pass it in the function that is launched.",
    patched=False,
)


class ForkWarning:
    """Python cannot remove a hook on `fork`, so one serves the whole process."""

    def __init__(self) -> None:
        self._is_hooked = self._is_due = False
        self._line: Location | None = None

    def expect_fork(self) -> None:
        """After an example has run backward. The warning names the line that is running."""
        self._is_due, self._line = True, calling_line()
        if not self._is_hooked and hasattr(os, "register_at_fork"):
            self._is_hooked = True
            os.register_at_fork(before=self._before_fork)

    def _before_fork(self) -> None:
        # A script that has started CUDA itself loses nothing, and a loader's workers do not train.
        if not self._is_due or torch.cuda.is_initialized() or CallStack().in_modules("torch.utils.data."):
            return
        self._is_due = False
        if getattr(torch, "accelerator", torch.cuda).device_count():
            action = "the fork goes ahead. That is harmless if the new process only prepares data."
            Reporter("").add(FORK_AFTER_EXAMPLE.finding("", self._line, action=action))


FORK_WARNING = ForkWarning()
