"""Keeps a mode on when backward runs part of forward again."""

from typing import Any

from torch.overrides import TorchFunctionMode

from ..reporting.locations import stack
from ..torch_private.modules import active_modes, checkpoint_record, reentrant_checkpoint_context

_HELD = "_ddpfix_guarded"


def hold_during_recomputation(mode: TorchFunctionMode) -> None:
    """Call it from forward: it covers the checkpoints and custom Functions that are running now."""
    for frame in stack():
        if (node := reentrant_checkpoint_context(frame)) is not None and not hasattr(node, _HELD):
            setattr(node, _HELD, True)
            _hold_around_node(node, mode)
        elif (record := checkpoint_record(frame)) is not None and not hasattr(record, _HELD):
            setattr(record, _HELD, True)
            record.recompute_fn = _under(mode, record.recompute_fn)


def _hold_around_node(node: Any, mode: TorchFunctionMode) -> None:
    def enter(gradients: Any) -> None:
        mode.__enter__()

    def leave(inputs: Any, outputs: Any) -> None:  # after an error, the engine resets the thread's modes
        if active_modes()[-1:] == [mode]:
            mode.__exit__(None, None, None)

    node.register_prehook(enter)
    node.register_hook(leave)


def _under(mode: TorchFunctionMode, function: Any) -> Any:
    def run(*args: Any) -> Any:
        with mode:
            return function(*args)

    return run
