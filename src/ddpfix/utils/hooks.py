"""Hooks on modules and parameters that no pickle or copy of the model takes along."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ..torch_private.modules import IS_REPLICA
from ..torch_private.reducer import post_hook_tables, pre_hook_table
from .compiling import uncompiled


class _CallHook:
    """A forward pre-hook. It has a class of its own so that pickling can tell it from the user's hooks."""

    def __init__(self, listener: Callable[[tuple[Any, ...]], None]) -> None:
        self.listener = listener

    @uncompiled
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if IS_REPLICA not in vars(module):  # DataParallel's replicas inherit hooks
            self.listener(args)


class _ModuleHook:
    """A forward hook or pre-hook that passes on the module. `torch.compile` may trace it."""

    def __init__(self, listener: Callable[[nn.Module], None]) -> None:
        self.listener = listener

    def __call__(self, module: nn.Module, *args_and_result: Any) -> None:
        self.listener(module)


_OURS = (_CallHook, _ModuleHook)


class HookSet:
    """Hooks that are removed together. They keep no module and no parameter alive."""

    def __init__(self) -> None:
        self._on_calls: list[RemovableHandle] = []
        self._on_gradients: list[RemovableHandle] = []

    def on_calls(self, modules: Iterable[nn.Module], listener: Callable[[tuple[Any, ...]], None]) -> None:
        """The listener gets the positional arguments of each call."""
        hook = _CallHook(listener)
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                self._on_calls.append(module.register_forward_pre_hook(hook))
                _hide_our_hooks(pre_hook_table(module))

    def around_calls(
        self,
        modules: Iterable[nn.Module],
        before: Callable[[nn.Module], None],
        after: Callable[[nn.Module], None],
    ) -> None:
        """`after` also follows a call that raised, even if that was in a hook ahead of `before`."""
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                self._on_calls.append(module.register_forward_pre_hook(_ModuleHook(before)))
                handle = module.register_forward_hook(_ModuleHook(after), prepend=True, always_call=True)
                self._on_calls.append(handle)
                hooks, always_called = post_hook_tables(module)
                always_called[handle.id] = hooks[handle.id]  # torch reads only the key
                for table in (pre_hook_table(module), hooks, always_called):
                    _hide_our_hooks(table)

    def on_gradient(self, parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
        """Frozen parameters get the hook too: it stays on, and fires once they are unfrozen."""
        if not can_train(parameter):
            return
        was_trainable = parameter.requires_grad
        parameter.requires_grad = True
        self._on_gradients.append(parameter.register_post_accumulate_grad_hook(hook))
        parameter.requires_grad = was_trainable

    def remove(self) -> None:
        for handle in self._on_gradients + self._on_calls:
            handle.remove()
        for handle in self._on_calls:
            for table in (reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)):
                if table is not None and not any(isinstance(hook, _OURS) for hook in table.values()):
                    vars(table).pop("__reduce_ex__", None)
        self._on_calls, self._on_gradients = [], []


def can_train(parameter: torch.Tensor) -> bool:
    """Whether autograd could give it a gradient, now or once it is unfrozen."""
    if is_lazy(parameter) or not parameter.is_leaf or parameter.is_inference():
        return False
    return parameter.is_floating_point() or parameter.is_complex()


def _hide_our_hooks(table: Any) -> None:
    # pickle and copy look for this method on the instance, so only this table is affected.
    table.__reduce_ex__ = _reduce_without_our_hooks(weakref.ref(table))


def _reduce_without_our_hooks(table: "weakref.ref[Any]") -> Callable[[int], Any]:
    def reduce(protocol: int) -> Any:
        kept = [item for item in (table() or {}).items() if not isinstance(item[1], _OURS)]
        return OrderedDict, (), None, None, iter(kept)

    return reduce
