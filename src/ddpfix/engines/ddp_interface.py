"""What scripts and frameworks ask of a DDP wrapper, answered for a prepared model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from ..grad_sync.process_state import supervisor
from ..torch_private.reducer import steps_an_optimizer
from ..utils.devices import device_of
from .ddp_driver import SYNC_FLAG, Driver, may_sync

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
    """On one device these do nothing, so that the same script runs there."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def require_backward_grad_sync(self) -> bool:
        return may_sync(self._driver.model)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        attributes = vars(self._driver.live_model())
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
        driver = self._driver
        if not callable(hook):
            raise TypeError(
                f"register_comm_hook takes (state, hook), and the hook must be callable, not {hook!r}."
            )
        if steps_an_optimizer(hook):
            raise ValueError(
                "A comm hook that steps the optimizer needs DDP's own reducer. Wrap the model in "
                "DistributedDataParallel yourself, and register the hook on that."
            )
        if driver.adoption is not None and (ddp := driver.adoption.ddp()) is not None:
            ddp.register_comm_hook(state, hook)
            return
        if driver.settings.comm_hook is not None:
            raise RuntimeError("register_comm_hook can only be called once for a model.")
        if driver.stock is not None:
            driver.stock.ddp.register_comm_hook(state, hook)
        driver.settings.comm_hook = state, hook
        if driver.member is not None:
            driver.member.reduction.spoil()

    @property
    def process_group(self) -> Any:
        if not self._is_multi_device():
            raise AttributeError("process_group")
        return self._driver.group()

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    @property
    def join_device(self) -> torch.device:
        return device_of(self._driver.live_model()) or torch.device("cpu")

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> AbstractContextManager[Any]:
        if not self._is_multi_device():
            return nullcontext()
        model: Any = self._driver.live_model()
        return Join(
            [model],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **settings: Any) -> JoinHook:
        driver, model = self._driver, self._driver.live_model()
        if self._is_multi_device():
            if not driver.is_adopted():
                driver.placement.before_joining(model)
            driver.start()
        if driver.stock is not None:
            return driver.stock.ddp.join_hook(**settings)
        return JoinHook() if driver.member is None else supervisor.shadow(driver.member, model, **settings)

    def _is_multi_device(self) -> bool:
        return not self._driver.is_closed and (self._driver.is_adopted() or self._driver.has_ranks())
