"""One prepared model's state, and the choice of an engine for each of its calls."""

import inspect
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .batch.chunk import is_in_replica
from .device_guard.guard import DeviceGuard
from .engines.data_parallel import ParallelEngine
from .engines.ddp import DistributedEngine
from .engines.ddp_interface import DDP_INTERFACE
from .engines.external_dp import REPLICA_INDEX, ForeignReplicas
from .engines.placement import Placement, with_inputs_on
from .inspection.kinds import is_users
from .integrations.transformers import LossScaleWatch
from .options import Options
from .patches.patcher import Patcher
from .reporting import Reporter
from .torch_private.modules import CALL, is_tracing
from .unsupported import Unsupported, find_unsupported
from .utils.compiling import uncompiled
from .utils.devices import device_of
from .utils.trees import tensors_in
from .wrapping import plain_class, unwrap, wrap

Run = Callable[..., Any]


class Session:
    """It holds the model weakly, so that deleting the model frees it."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options = options
        self.model: Callable[[], nn.Module | None] = weakref.ref(model, lambda _: self.close())
        self.reporter = Reporter(type(model).__name__, strict=options.strict)
        self._patcher = Patcher(self.reporter, options.skip)
        self._placement = Placement(options, self.reporter)
        self._parallel = ParallelEngine(options, self.reporter, self._patcher)
        self._foreign = ForeignReplicas(self.reporter, self._patcher, options.skip)
        self._loss_scale = LossScaleWatch(self.reporter, options.skip)
        self._distributed: DistributedEngine | None = None
        self._unsupported: Unsupported | None = None
        self._may_become_whole = False
        self._is_multi_device = False
        self._is_closed = False
        self._thread = threading.local()

    def open(self, model: nn.Module, *, ddp: nn.Module | None = None, is_copy: bool = False) -> None:
        """All or nothing: whatever can fail comes before the first change, or is undone."""
        self.reporter.quiet = is_copy
        self._unsupported = find_unsupported(model)
        if self._unsupported is None:
            self._patcher.inspect(model)
        else:
            self._may_become_whole = not self._unsupported.is_whole
            self.reporter.add(self._unsupported.finding())
        self.reporter.quiet = False
        wrap(model, self)
        try:
            self._start_engines(model, ddp, is_copy)
        except BaseException:
            self.close()
            raise

    def _start_engines(self, model: nn.Module, ddp: nn.Module | None, is_copy: bool) -> None:
        if self.options.strategy in ("auto", "ddp") and (
            self._unsupported is None or self._unsupported.is_whole
        ):
            self._distributed = DistributedEngine(model, self.options, self.reporter)
            if ddp is not None:
                self._distributed.adopt(ddp)
            self._distributed.attach(is_copy=is_copy)
            self._is_multi_device = self._distributed.in_charge()
        if not self._is_multi_device and self._unsupported is None:
            if not is_copy:
                self._placement.settle(model)
            self._is_multi_device = self._placement.may_split()

    def close(self) -> None:
        self._is_closed = True
        if self._distributed is not None:
            self._distributed.close()
        self._patcher.close()
        if (model := self.model()) is not None:
            unwrap(model)

    def recipe(self, *, is_copy: bool) -> Callable[[nn.Module], nn.Module]:
        return partial(_prepared_again, self.options, is_copy)

    def attribute(self, name: str) -> Any:
        if name not in DDP_INTERFACE or self._distributed is None:
            raise AttributeError(name)
        return getattr(self._distributed, name)

    def before_scripting(self) -> None:
        if self._distributed is not None:  # TorchScript would try to compile them
            self._distributed.remove_hooks_on_children()

    def is_passive(self) -> bool:
        return not self._is_multi_device and not (dist.is_available() and dist.is_initialized())

    def replicated(self, model: nn.Module, replica: nn.Module) -> None:
        if is_in_replica() or model is not self.model() or self._unsupported is not None:
            unwrap(replica)
        else:
            self._foreign.seat(model, replica)
            self._loss_scale.look_for_trainer()

    def call(self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, is_outermost = self._choose(model, name, (args, kwargs), torch.compiler.is_compiling())
        if not is_outermost:
            return run(*args, **kwargs)
        try:
            return run(*args, **kwargs)
        finally:
            self._leave()

    @uncompiled
    def _choose(self, model: nn.Module, name: str, arguments: Any, is_compiled: bool) -> tuple[Run, bool]:
        """What to call, and whether the calls that it makes to the model are then left alone."""
        plain = partial(_call_plainly, model, name)
        if REPLICA_INDEX in model.__dict__:
            return partial(self._foreign.call, model, partial(self._loss_scale.call, plain)), False
        is_forward = name in ("forward", "__call__", CALL)
        if self._is_left_alone(model):
            return self._nested(plain) if is_forward and model is self.model() else plain, False
        if not is_forward and not any(True for _ in tensors_in(arguments)):
            # `sample(n)` needs no engine. A library's, such as `save_pretrained`, needs nothing.
            is_own = is_users(inspect.unwrap(getattr(plain_class(model), name)))
            return partial(self._guarded, model, name, is_compiled, False) if is_own else plain, False
        if self._may_become_whole:
            self._look_again(model)
        if self._distributed is not None and self._distributed.in_charge():
            self._is_multi_device = True
            run: Run = partial(self._guarded, model, name, is_compiled, True)
            run = partial(
                self._on_rank, run if is_compiled else partial(self._loss_scale.call, run), is_forward
            )
        elif self._unsupported is not None:
            return plain, False
        else:
            run = partial(self._guarded, model, name, is_compiled, False)
            gpus = self._placement.gpus_for(model, arguments)
            if len(gpus) > 1 and is_forward:
                whole = partial(with_inputs_on, gpus[0], run)
                run = partial(self._parallel.call, model, name, whole, gpus, is_compiled)
            elif len(gpus) > 1 and name != "generate":
                self.reporter.note(f"{name}() runs on the first GPU. Only its calls to forward are split.")
                return partial(with_inputs_on, gpus[0], run), False
        self._thread.is_inside, self._thread.is_in_method = True, not is_forward
        return run, True

    @uncompiled
    def _leave(self) -> None:
        self._thread.is_inside = self._thread.is_in_method = False

    def _is_left_alone(self, model: nn.Module) -> bool:
        is_nested = getattr(self._thread, "is_inside", False) or is_in_replica()
        return is_nested or model is not self.model() or self._is_closed or is_tracing()

    def _nested(self, plain: Run) -> Run:
        """One of the model's own methods may call a framework's DDP, which then has to be adopted."""
        is_in_method = getattr(self._thread, "is_in_method", False)
        if is_in_method and self._distributed is not None and self._distributed.is_called_by_a_wrapper():
            return partial(self._on_rank, plain, True)
        return plain

    def _look_again(self, model: nn.Module) -> None:
        """Weights on `meta` may have been loaded by the first call."""
        self._may_become_whole, self._unsupported = False, find_unsupported(model)
        if self._unsupported is None:
            self.reporter.note(
                "By its first call the model was whole on one device, so it was prepared then."
            )
            self._patcher.inspect(model)
            self._start_engines(model, None, is_copy=False)

    def _on_rank(self, run: Run, is_forward: bool, /, *args: Any, **kwargs: Any) -> Any:
        assert self._distributed is not None
        return self._distributed.call(run, args, kwargs, is_forward=is_forward)

    def _guarded(
        self, model: nn.Module, name: str, is_compiled: bool, is_rank: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        guard, quiet = self._guard(model, name, (args, kwargs), is_compiled, is_rank)
        if guard is None:
            return _call_plainly(model, name, *args, **kwargs)
        return guard.run(partial(_call_plainly, model, name), args, kwargs, quiet)

    @uncompiled
    def _guard(
        self, model: nn.Module, name: str, arguments: Any, is_compiled: bool, is_rank: bool
    ) -> tuple[DeviceGuard | None, list[nn.Module]]:
        sentry = self._patcher.sentry
        device = device_of(model) or next(
            (each.device for each in tensors_in(arguments) if each.is_cuda), None
        )
        if device is None or self._unsupported is not None:
            return None, []
        if is_rank:
            sentry.settle_on_rank(model, device)
        if device.type != "cuda" or is_compiled:
            return None, []
        return sentry.guard_for_call(model, name, arguments, device, is_rank)


def _call_plainly(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(plain_class(model), name)(model, *args, **kwargs)


def _prepared_again(options: Options, is_copy: bool, model: nn.Module) -> nn.Module:
    Session(model, options).open(model, is_copy=is_copy)
    return model
