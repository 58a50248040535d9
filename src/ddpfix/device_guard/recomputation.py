"""Keeps a mode on when backward runs part of forward again."""

from collections.abc import Callable
from typing import Any

from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from ..stack import CallStack
from ..torch_private.frames import running_checkpoints, running_function_nodes
from ..torch_private.modules import active_modes


def hold_during_recomputation(mode: TorchFunctionMode, stack: CallStack) -> None:
    """Call it from forward: it covers the checkpoints and custom Functions that are running now."""
    marker = f"_ddpfix_{type(mode).__name__}"
    for node in running_function_nodes(stack):
        if not hasattr(node, marker):
            setattr(node, marker, True)
            _hold_around_node(node, mode)
    for record in running_checkpoints(stack):
        if not hasattr(record, marker):
            setattr(record, marker, True)
            record.recompute_fn = _under(mode, record.recompute_fn)


def _hold_around_node(node: Node, mode: TorchFunctionMode) -> None:
    def enter(gradients: Any) -> None:
        mode.__enter__()

    def leave(inputs: Any, outputs: Any) -> None:  # after an error, the engine resets the thread's modes
        if mode in active_modes():
            mode.__exit__(None, None, None)

    node.register_prehook(enter)
    node.register_hook(leave)


def _under(mode: TorchFunctionMode, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with mode:
            return function(*args)

    return run
