"""The DDP engine of one prepared model: every way into training ends up at its driver."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..comm import launcher
from ..grad_sync.model_state import ModelState
from ..grad_sync.process_state import supervisor
from ..reporting import Layout
from ..torch_private.reducer import active_ddp
from ..utils.compiling import uncompiled
from .base import Call, Engine, EngineContext
from .ddp_driver import Driver
from .ddp_interface import WrapperInterface
from .external_ddp import adoption_of, wraps
from .rank_placement import Arguments, moved_to
from .single_device import SingleDeviceEngine


class DistributedEngine(WrapperInterface, Engine):
    """Holds the model weakly, and changes nothing until `attach`."""

    def __init__(self, model: nn.Module, context: EngineContext) -> None:
        options, reporter = context.options, context.reporter
        self._local = SingleDeviceEngine(context, is_rank=True)
        self._was_in_charge = False
        super().__init__(Driver(model, options, reporter))
        self._options, self._reporter = options, reporter
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()  # wrappers of other models
        self._is_copy = False

    def setup(self, model: nn.Module, *, is_copy: bool) -> None:
        """A deep copy, such as an average of the weights, may be made on one rank: it waits for no other."""
        driver = self._driver
        self._is_copy = is_copy
        if driver.adoption is not None:
            self._was_in_charge = self.in_charge()
            return
        with contextlib.ExitStack() as undo:
            undo.callback(driver.close)
            self._register_hooks(model)
            if not is_copy:
                driver.announce_as_original()
            if driver.has_ranks():
                if not is_copy:
                    driver.placement.settle(model, undo)
                    driver.broadcast_at_once()
                driver.describe()
            elif self._options.strategy == "ddp":
                self._reporter.note('strategy="ddp" found one rank at prepare. torchrun starts several.')
            undo.pop_all()
        self._was_in_charge = self.in_charge()

    def adopt(self, ddp: Any) -> None:
        """Best called before `attach`, so that the wrapper and not the launcher says where the model is."""
        self._driver.adopt(ddp)

    def teardown(self) -> None:
        self._driver.close()

    def in_charge(self) -> bool:
        return self._is_multi_device() or (not self._driver.is_closed and self._calling_wrapper() is not None)

    def remove_hooks_on_children(self) -> None:
        self._driver.child_hooks.remove()

    def is_called_by_a_wrapper(self) -> bool:
        return self._calling_wrapper() is not None

    def accepts(self, call: Call) -> bool:
        is_accepted = call.is_batched and self.in_charge()
        self._was_in_charge |= is_accepted
        return is_accepted

    def is_multi_device(self) -> bool:
        return self._was_in_charge

    def describe(self) -> Layout | None:
        return self._driver.layout

    def run(self, call: Call) -> Any:
        run: Callable[..., Any] = partial(self._run_local, call)
        run, (args, kwargs), member, origin = self._enter(run, (call.args, call.kwargs), call.is_forward)
        return _leave(run(*args, **kwargs), member, origin)

    def _run_local(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        call.args, call.kwargs = args, kwargs
        return self._local.run(call)

    @uncompiled
    def _enter(
        self, run: Callable[..., Any], arguments: Arguments, is_forward: bool
    ) -> tuple[Callable[..., Any], Arguments, ModelState | None, torch.device | None]:
        driver, model, origin = self._driver, self._driver.live_model(), None
        if self._follows_wrapper(arguments):
            return run, arguments, None, None
        if driver.is_adopted():
            is_forward = False
        else:
            # Before any move: a model that is spread over devices must stay so.
            if driver.placement.would_move(model, arguments) and driver.is_obstructed():
                return run, arguments, None, None
            arguments, origin = driver.placement.bring_together(model, arguments)
            if self._would_train(model):
                driver.start()
        if driver.stock is not None and torch.is_grad_enabled():
            driver.stock.follow(model)
            run = partial(driver.stock.ddp, run)
        member = driver.member
        return run, arguments, member if member and member.open_call(arguments, is_forward) else None, origin

    def _follows_wrapper(self, arguments: Arguments) -> bool:
        """Whether somebody else's DDP is calling. It is adopted in the middle of its first call."""
        ddp = self._calling_wrapper()
        if ddp is not None:
            is_first_call = adoption_of(ddp) is None
            self._driver.adopt(ddp)
            if is_first_call and self._driver.adoption is not None:
                self._driver.adoption.join_call(ddp, arguments)
        return ddp is not None

    def _calling_wrapper(self) -> Any:
        ddp, driver = active_ddp(), self._driver
        if ddp is None or ddp in self._strangers or (driver.stock is not None and ddp is driver.stock.ddp):
            return None
        if (driver.adoption is not None and driver.adoption.ddp() is ddp) or wraps(ddp, driver.live_model()):
            return ddp
        self._strangers.add(ddp)
        return None

    def _would_train(self, model: nn.Module) -> bool:
        if not torch.is_grad_enabled() or launcher.is_waiting_for_framework():
            return False
        if self._is_copy and not model.training and not self._driver.has_started:
            return False  # most likely one rank's validation. A backward pass still starts the engine.
        return any(parameter.requires_grad for parameter in model.parameters())

    def _register_hooks(self, model: nn.Module) -> None:
        """For training that does not come through `call`."""
        on_gradient = uncompiled(_weakly(self._gradient_came))
        for parameter in model.parameters():
            self._driver.gradient_hooks.on_gradient(parameter, on_gradient)
        if self._driver.has_ranks():
            children = [module for module in model.modules() if module is not model]
            self._driver.child_hooks.on_calls(children, _weakly(self._child_called))

    def _child_called(self, args: tuple[Any, ...]) -> None:
        driver, model = self._driver, self._driver.model()
        if model is None or self._follows_wrapper(((), {})) or not driver.has_ranks():
            return
        if driver.placement.would_move(model, (args, {})) and not driver.is_obstructed():
            driver.placement.follow_inputs(model, (args, {}))
        if self._would_train(model):
            driver.start()
            if driver.member is not None and driver.member.trains():
                driver.member.sync_module_states()
                driver.member.observer.notice_bypass()

    def _gradient_came(self, parameter: torch.Tensor) -> None:
        driver = self._driver
        driver.gradient_hooks.remove()
        if driver.model() is not None and driver.has_ranks():
            driver.start()
            if driver.member is not None:
                supervisor.first_gradient_came(driver.member, parameter)


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)

    def call(argument: Any) -> None:
        if (alive := reference()) is not None:
            alive(argument)

    return call


@uncompiled
def _leave(result: Any, member: ModelState | None, origin: torch.device | None) -> Any:
    if member is not None:
        member.close_call(result)
    return moved_to(origin, result)
