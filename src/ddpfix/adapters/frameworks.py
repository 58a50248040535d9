"""Notices when Trainer or Accelerate wraps a prepared model, which is before its first call."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ..engines.base import EngineContext
from ..integrations.accelerate import is_accelerate_calling, is_accelerates
from ..integrations.transformers import TRAINER_SCALES_LOSS, UNKNOWN_TRAINER, calling_trainer, moved_internal
from ..stack import CallStack
from ..torch_private.modules import is_lazy
from ..utils.compiling import uncompiled
from ..wrapping import inside_wrappers
from . import wrappers
from .trainer import OneProcessTrainer, RankTrainer, TrainerAdapter, has_plain_ranks


class FrameworkAdapter:
    """Adapts the wrappers and Trainers of one prepared model. It holds all of them, and the model, weakly."""

    def __init__(self, model: nn.Module, context: EngineContext, may_split: Callable[[], bool]) -> None:
        self._model, self._context, self._may_split = weakref.ref(model), context, may_split
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trainers: weakref.WeakKeyDictionary[Any, TrainerAdapter] = weakref.WeakKeyDictionary()

    def setup(self, ddp: nn.Module | None) -> None:
        """`ddp` is the wrapper that `prepare` was given, if any."""
        _WATCHER.add(self)
        if ddp is not None and is_accelerates(ddp):
            self._show_model(ddp)

    def teardown(self) -> None:
        _WATCHER.discard(self)
        for adapter in list(self._trainers.values()):
            adapter.remove()
        for wrapper in list(self._wrappers):
            wrappers.release(wrapper)
        self._trainers.clear()
        self._wrappers.clear()

    def on_wrap(self, wrapper: nn.Module, module: nn.Module, caller: CallStack) -> None:
        """The constructor of a DataParallel or a DDP is being given `module`."""
        model = self._model()
        if model is None or not any(vars(each) is vars(model) for each in module.modules()):
            return
        trainer = calling_trainer(caller)
        if trainer is not None or is_accelerate_calling(caller):
            self._show_model(wrapper)
        if trainer is not None and _inner(module) is _inner(trainer.model):
            self._adapt(trainer, wrapper)

    def adapt_trainer(self, trainer: Any) -> None:
        """For a Trainer that may have wrapped the model already, or was given it in a wrapper."""
        wrapper = trainer.model_wrapped
        if isinstance(wrapper, nn.DataParallel | DistributedDataParallel):
            self._show_model(wrapper)
        self._adapt(trainer, wrapper)

    def _show_model(self, wrapper: nn.Module) -> None:
        wrappers.show_model(wrapper)
        self._wrappers.add(wrapper)

    def _adapt(self, trainer: Any, wrapper: nn.Module) -> None:
        context = self._context
        if TRAINER_SCALES_LOSS.name in context.options.skip or context.options.strategy == "none":
            return
        is_split = isinstance(wrapper, nn.DataParallel) and self._can_split(trainer, wrapper)
        if not is_split and not has_plain_ranks(trainer):
            return
        if (missing := moved_internal(trainer)) is not None:
            problem = f"This version of transformers lacks {missing}, which ddpfix relies on."
            action = "Trainer is left as it is, and may scale the loss wrongly."
            context.reporter.advise(UNKNOWN_TRAINER.finding(problem=problem, action=action))
            return
        adapter = self._trainers.get(trainer)
        if adapter is None or not (adapter.is_active(trainer) and adapter.is_in_place()):
            adapter = self._trainers[trainer] = (
                OneProcessTrainer(trainer, context.reporter)
                if is_split
                else RankTrainer(trainer, context.reporter, context.options.skip)
            )
        if isinstance(adapter, OneProcessTrainer) and isinstance(wrapper, nn.DataParallel):
            wrappers.replace_forward(wrapper, adapter.forward)

    def _can_split(self, trainer: Any, wrapper: nn.DataParallel) -> bool:
        """What lies outside the prepared model would run on the first GPU, so it must be the lesser part."""
        model = self._model()
        is_stock = type(wrapper).__module__ == nn.DataParallel.__module__
        return (
            model is not None and is_stock and self._may_split() and 2 * _size(model) > _size(trainer.model)
        )


def _inner(module: nn.Module) -> nn.Module:
    return inside_wrappers(module)[0]


def _size(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if not is_lazy(each))


class _WrapWatcher:
    """One hook in torch's global registry, which is there only while some model is prepared."""

    def __init__(self) -> None:
        self._adapters: weakref.WeakSet[FrameworkAdapter] = weakref.WeakSet()
        self._hook: RemovableHandle | None = None

    def add(self, adapter: FrameworkAdapter) -> None:
        self._adapters.add(adapter)
        if self._hook is None:
            self._hook = register_module_module_registration_hook(_on_registration)

    def discard(self, adapter: FrameworkAdapter) -> None:
        self._adapters.discard(adapter)
        if not self._adapters and self._hook is not None:
            self._hook.remove()
            self._hook = None

    @uncompiled
    def on_wrap(self, wrapper: nn.Module, module: nn.Module) -> None:
        caller = CallStack()
        try:
            for adapter in list(self._adapters):
                adapter.on_wrap(wrapper, module, caller)
        finally:
            caller.release()


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (
        name == "module"
        and child is not None
        and isinstance(parent, nn.DataParallel | DistributedDataParallel)
    ):
        _WATCHER.on_wrap(parent, child)


_WATCHER = _WrapWatcher()
