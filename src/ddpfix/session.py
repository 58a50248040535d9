"""One prepared model: gives each of its calls to the first engine that accepts it."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .adapters import FrameworkAdapter
from .engines.base import Call, Engine, EngineContext
from .engines.data_parallel import DataParallelEngine
from .engines.ddp import DDPEngine
from .engines.ddp_interface import DDP_INTERFACE, WrapperInterface
from .engines.external_dp import ExternalDataParallelEngine
from .engines.single_device import SingleDeviceEngine
from .options import Options
from .replicas.replica import is_in_replica
from .reporting import Layout, Reporter, debug
from .rules import ENGINE_OF
from .stack import CallStack
from .torch_private.dynamo import is_under_compile
from .torch_private.modules import IS_REPLICA, is_tracing
from .unsupported import find_unsupported
from .utils.compiling import uncompiled
from .utils.exiting import is_exiting
from .wrapping import unwrap, wrap


class _RunningCall(threading.local):
    """The model's call that is running in this thread, if it covers the calls that it makes."""

    outer: Call | None = None


class Session:
    """All of ddpfix's state for one model. It holds the model weakly, so that deleting the model frees it."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        debug.configure()
        self.options = options
        self._is_exiting = is_exiting
        self.model: Callable[[], nn.Module | None] = weakref.ref(model, self._on_model_freed)
        self.reporter = Reporter(
            type(model).__name__, strict=options.strict, describe=self._describe, engine_of=ENGINE_OF
        )
        self._context = EngineContext(options, self.reporter)
        self._external_dp = ExternalDataParallelEngine(self._context)
        self._data_parallel = DataParallelEngine(self._context)
        self.frameworks = FrameworkAdapter(model, self._context, self._data_parallel.is_multi_device)
        self._ddp: DDPEngine | None = None
        self._ddp_interface: WrapperInterface | None = None
        # The engines for the model's own calls, in the order in which they are asked.
        self._engines: list[Engine] = [self._data_parallel, SingleDeviceEngine(self._context)]
        self._may_become_supported = False
        self._is_closed = False
        self._thread = _RunningCall()

    def open(self, model: nn.Module, *, ddp: nn.Module | None = None, is_copy: bool = False) -> None:
        """All or nothing: whatever can fail comes before the first change, or is undone."""
        self.reporter.quiet = is_copy
        unsupported = self._context.unsupported = find_unsupported(model)
        if unsupported is None:
            self._context.patcher.inspect(model)
        else:
            self._may_become_supported = not unsupported.is_whole
            self.reporter.add(unsupported.finding())
        self.reporter.quiet = False
        try:
            self._set_up_engines(model, ddp, is_copy)
            self.frameworks.setup(ddp)
        except BaseException:
            self.close()
            raise

    def _set_up_engines(self, model: nn.Module, ddp: nn.Module | None, is_copy: bool) -> None:
        unsupported = self._context.unsupported
        if self.options.strategy in ("auto", "ddp") and (unsupported is None or unsupported.is_whole):
            self._ddp = DDPEngine(model, self._context)
            self._ddp_interface = WrapperInterface(model, self._ddp)
            self._engines[:0] = self._ddp.external, self._ddp
            if isinstance(ddp, DistributedDataParallel):
                self._ddp.external.take_over(ddp)
        for engine in self._engines:
            engine.setup(model, is_copy=is_copy)
            if engine.is_multi_device():
                break
        wrap(model, self)

    def set_original(self, original: "Session | None") -> None:
        """Of a deep copy. None once the script has called `prepare` on the copy itself."""
        if self._ddp is not None:
            self._ddp.set_original(None if original is None else original._ddp)

    def close(self) -> None:
        self._is_closed = True
        for engine in self._engines:
            engine.teardown()
        self.frameworks.teardown()
        self._context.patcher.teardown()
        if (model := self.model()) is not None:
            unwrap(model)

    def _on_model_freed(self, _: object) -> None:
        if not self._is_exiting():  # there is nothing left to undo, and no global name to do it with
            self.close()

    def call(self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, engine = self._enter(model, name, args, kwargs, is_under_compile())
        try:
            return call.run_plain() if engine is None else engine.run(call)
        finally:
            self._leave(call)

    @uncompiled
    def _enter(
        self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> tuple[Call, Engine | None]:
        call = Call(model, name, args, kwargs, CallStack(), is_compiled, self._thread.outer)
        engine = self._choose_engine(call)
        self._context.has_had_call |= call.is_batched
        if debug.is_on and call.outer is None and not is_in_replica():
            debug.log(
                f"{self.reporter.model_name}.{name}: {type(engine).__name__ if engine else 'no engine'}"
            )
        if engine is not None and call.outer is None and engine.covers_inner_calls(call):
            self._thread.outer = call
        return call, engine

    @uncompiled
    def _leave(self, call: Call) -> None:
        self._thread.outer = call.outer
        call.caller.release()
        self.reporter.after_call()

    def _choose_engine(self, call: Call) -> Engine | None:
        """None for a call that runs as the user wrote it."""
        if self._external_dp.accepts(call):
            return self._external_dp
        if self._is_closed:
            return None
        if call.model is not self.model():
            return self._data_parallel if self._splits_clone(call) else None
        if call.outer is not None:
            # One of the model's own methods may call a framework's DDP wrapper, which calls forward.
            if self._ddp is None or not call.is_forward or call.outer.is_forward:
                return None
            return None if self._ddp.external.calling_wrapper() is None else self._ddp.external
        if is_in_replica() or is_tracing():
            return None
        if self._may_become_supported and call.is_batched:
            self._look_again(call)
        for engine in self._engines:
            if engine.accepts(call):
                return engine
        return None

    def _splits_clone(self, call: Call) -> bool:
        """A clone that was made from the model's `__dict__`, as for meta-learning, is split as the model is.

        On a rank it needs no engine: its gradients reach the model's parameters, and are exchanged there.
        """
        if call.outer is not None or IS_REPLICA in vars(call.model) or is_in_replica() or is_tracing():
            return False
        return self._data_parallel.is_multi_device() and self._data_parallel.accepts(call)

    def _look_again(self, call: Call) -> None:
        """Weights that were on `meta` at `prepare` may have been loaded by the first call."""
        self._may_become_supported = False
        self._context.unsupported = find_unsupported(call.model, call.caller)
        if self._context.unsupported is None:
            self.reporter.note(
                "By its first call the model was whole on one device, so it was prepared then."
            )
            self._context.patcher.inspect(call.model)
            self._set_up_engines(call.model, None, is_copy=False)

    def _describe(self) -> Layout:
        layouts = (engine.describe() for engine in (self._external_dp, *self._engines))
        return next(filter(None, layouts), Layout())

    # What follows is the rest of `wrapping.Handler`.

    def is_passive(self) -> bool:
        return not any(engine.is_multi_device() for engine in self._engines)

    def replicated(self, model: nn.Module, replica: nn.Module) -> None:
        if is_in_replica() or model is not self.model() or self._context.unsupported is not None:
            unwrap(replica)
        else:
            self._external_dp.on_replicate(model, replica)

    def before_scripting(self) -> None:
        if self._ddp is not None:  # TorchScript would try to compile the hooks
            self._ddp.remove_hooks_on_children()

    def before_saving(self, model: nn.Module) -> None:
        if self._ddp is not None:
            self._ddp.before_saving(model)

    def attribute(self, name: str) -> Any:
        if name not in DDP_INTERFACE or self._ddp_interface is None:
            raise AttributeError(name)
        return getattr(self._ddp_interface, name)

    def recipe(self, *, is_copy: bool) -> Callable[[nn.Module], nn.Module]:
        return functools.partial(_prepared_again, self.options, self if is_copy else None)


def _prepared_again(options: Options, original: Session | None, model: nn.Module) -> nn.Module:
    session = Session(model, options)
    session.open(model, is_copy=original is not None)
    session.set_original(original)
    return model
