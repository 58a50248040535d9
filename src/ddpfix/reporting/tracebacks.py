"""An exception as the user wants to read it: their own frames, and none of ours or torch's."""

import traceback

from .findings import printable
from .locations import is_torch_or_stdlib


def users_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not is_torch_or_stdlib(frame.filename)]
        linked = (part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ()))
        pending += [other for other in linked if other is not None]
    return "\n".join(map(printable, "".join(summary.format()).rstrip().split("\n")))


def error_summary(error: BaseException) -> str:
    """One line."""
    lines = str(error).strip().splitlines() or [""]
    if "Original Traceback (most recent call last):" in lines:  # DataParallel's wrapping
        return f"{lines[-1]} ({lines[0].rstrip('.')})"
    return f"{type(error).__name__}: {lines[0]}".removesuffix(": ")
