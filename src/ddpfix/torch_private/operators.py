"""The private places in which torch keeps its operators and its compiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.jit import _builtins

COMPILER_PACKAGE = "torch._dynamo"
OPERATORS_MODULE = "torch._ops"
ASYNC_ASSERT = "_assert_async"
# `nn.functional` calls dropout and other operators through this namespace, and not through `torch`.
FUNCTIONAL_OPERATORS = torch._VF


def native_tensor_method(name: str) -> Callable[..., Any]:
    """The C++ method, even where `torch.Tensor`'s attribute has been replaced."""
    return getattr(torch._C.TensorBase, name)


def register_script_operator(function: Callable[..., Any], name: str) -> None:
    """Have TorchScript compile calls of `function` as `aten::<name>`. It finds operators by identity."""
    _builtins._register_builtin(function, f"aten::{name}")


def without_function_modes() -> AbstractContextManager[Any]:
    """A block whose operations no TorchFunctionMode sees."""
    return torch._C.DisableTorchFunction()
