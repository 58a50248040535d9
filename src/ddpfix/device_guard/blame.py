"""Finds the line of the user's that handed a stray tensor to a library, whose own lines are correct."""

from collections.abc import Callable, Iterator

import torch

from ..inspection.ownership import is_users_file
from ..reporting.locations import is_installed, is_torch_or_stdlib
from ..stack import CallStack, Frame
from ..utils.trees import tensors_in


def calls_into_libraries(stack: CallStack) -> Iterator[tuple[Frame, Frame]]:
    """Each caller that is more the user's than all the code inside it, with its callee. Innermost first."""
    callee, nearest = None, None
    for frame in stack:
        file = frame.code.co_filename
        if not is_torch_or_stdlib(file) and frame.code.co_name != "__torch_function__":
            nearness = is_users_file(file) * (1 if is_installed(file) else 2)
            if callee is not None and nearest is not None and nearness > nearest:
                yield frame, callee
            nearest = max(nearness, nearest or 0)
        callee = frame


def handing_frame(stack: CallStack, is_stray: Callable[[torch.Tensor], bool]) -> Frame | None:
    """None if no stray tensor is among the arguments of those calls, so that the library made it."""
    handing = None
    for caller, callee in calls_into_libraries(stack):
        if not any(each.dim() and is_stray(each) for each in tensors_in(callee.arguments())):
            break
        handing = caller
    return handing
