"""The private names through which ddpfix tells `torch.compile` which frames to compile."""

from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from .modules import is_dynamo_loaded

_eval_frame: Any = torch._C._dynamo.eval_frame  # it needs no import of torch._dynamo


def skip_frames_of(code: CodeType) -> None:
    """Dynamo will not start to compile at this code. It still inlines it, and compiles what it calls."""
    if hasattr(_eval_frame, "skip_code"):  # older torch
        _eval_frame.skip_code(code)
    else:
        action = _eval_frame._FrameAction
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT))


def is_under_compile() -> bool:
    """Whether dynamo is tracing this code, or would compile a function that it called."""
    if torch.compiler.is_compiling():
        return True
    if not is_dynamo_loaded():
        return False
    callback = _eval_frame.set_eval_frame(None)
    _eval_frame.set_eval_frame(callback)
    return callback is not None


def with_compilable_frame(method: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts at none of torch's own functions, so `torch.compile` calls one through a wrapper."""
    is_skipped = isinstance(method, FunctionType | MethodType) and torch._dynamo.trace_rules.check(method)
    return torch._dynamo.external_utils.wrap_inline(method) if is_skipped else method
