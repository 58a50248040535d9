"""What scripts and frameworks ask of a DDP wrapper, answered for a prepared model."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from ..grad_sync.no_sync import SYNC_FLAG, may_sync
from ..torch_private.reducer import CommHook, steps_an_optimizer
from ..utils.devices import device_of
from .ddp import DDPEngine

DDP_INTERFACE = frozenset(
    {
        "join",
        "join_device",
        "join_hook",
        "join_process_group",
        "no_sync",
        "process_group",
        "register_comm_hook",
        SYNC_FLAG,
    }
)


class WrapperInterface:
    """A prepared model gets the attributes in `DDP_INTERFACE` from here, unless it has its own.

    On one device they do nothing, so that the same script runs there.
    """

    def __init__(self, model: nn.Module, engine: DDPEngine) -> None:
        self._model, self._engine, self._external = weakref.ref(model), engine, engine.external

    @property
    def require_backward_grad_sync(self) -> bool:
        return may_sync(self._model)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        attributes = vars(self._live_model())
        before = attributes.get(SYNC_FLAG)
        attributes[SYNC_FLAG] = False
        try:
            yield
        finally:
            if before is None:
                attributes.pop(SYNC_FLAG, None)
            else:
                attributes[SYNC_FLAG] = before

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise TypeError(
                f"register_comm_hook takes (state, hook), and the hook must be callable, not {hook!r}."
            )
        if steps_an_optimizer(hook):
            raise ValueError(
                "A comm hook that steps the optimizer needs DDP's own reducer. Wrap the model in "
                "DistributedDataParallel yourself, and register the hook on that."
            )
        if self._external.wrapper is not None and (ddp := self._external.wrapper.ddp()) is not None:
            ddp.register_comm_hook(state, hook)
        else:
            self._engine.register_comm_hook(CommHook(state, hook))

    @property
    def process_group(self) -> dist.ProcessGroup:
        if (wrapper := self._external.active_wrapper()) is not None:
            return wrapper.group
        if not self._engine.has_ranks():
            raise AttributeError("process_group")
        return self._engine.process_group(self._live_model())

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.process_group

    @property
    def join_device(self) -> torch.device:
        return device_of(self._live_model()) or torch.device("cpu")

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> AbstractContextManager[Any]:
        if self._external.active_wrapper() is None and not self._engine.has_ranks():
            return nullcontext()
        model: Any = self._live_model()
        return Join(
            [model],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **settings: Any) -> JoinHook:
        owner = self._external.active_wrapper() or self._engine
        return owner.join_hook(self._live_model(), **settings)

    def _live_model(self) -> nn.Module:
        model = self._model()
        assert model is not None, "the engine outlived its model"
        return model
