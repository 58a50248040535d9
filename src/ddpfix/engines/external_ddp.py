"""Supervises a DDP wrapper that somebody else built: a script, Accelerate, Trainer or Lightning."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from ..grad_sync.keywords import REPLACED_SEARCH, SyncSettings
from ..grad_sync.model_state import ModelConfig, ModelState
from ..grad_sync.no_sync import SYNC_FLAG, may_sync
from ..grad_sync.process_state import PROCESS
from ..reporting import Layout, Reporter, debug
from ..stack import CallStack
from ..torch_private import reducer as private
from ..torch_private.frames import wrapper_arguments
from ..unsupported import Unsupported
from ..utils.compiling import uncompiled
from ..utils.instances import instances_of
from ..utils.trees import tensors_in
from .base import Call, Engine, EngineContext
from .moved_arguments import MovedArguments
from .rank_group import layout_of
from .rank_placement import RankPlacement, move_output
from .single_device import SingleDeviceEngine
from .stock_ddp import is_shell, reason_for_stock, warn_unsupervised

_SUPERVISED = "_ddpfix_is_supervised"


class ExternalDDPEngine(Engine):
    """Runs the calls of a model that is inside somebody else's DDP wrapper.

    It learns of the wrapper from `prepare(wrapper)`, or else in the middle of the wrapper's first call. From
    then on, the wrapper's own forward does the work before and after each call: see `WrapperState`.
    """

    def __init__(
        self,
        model: nn.Module,
        context: EngineContext,
        *,
        on_take_over: Callable[[], None],
        on_unsupported: Callable[[Unsupported], None],
    ) -> None:
        """`on_take_over` has to stop any other exchange of this model's gradients."""
        self._model = weakref.ref(model)
        self._options, self._reporter = context.options, context.reporter
        self._on_take_over, self._on_unsupported = on_take_over, on_unsupported
        self._local = SingleDeviceEngine(context, is_rank=True)
        self.wrapper: WrapperState | None = None
        self._unrelated: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # around other models
        self._layout: Layout | None = None
        self._is_closed = self._was_wrapped = False

    def accepts(self, call: Call) -> bool:
        return call.is_batched and (self.calling_wrapper() is not None or self.active_wrapper() is not None)

    def run(self, call: Call) -> Any:
        state, moved = self._pre_forward(call)
        output = self._local.run(call)
        if moved is not None:
            moved.write_back()
        if state is not None:
            _post_forward(state, output)
        return output

    @uncompiled
    def _pre_forward(self, call: Call) -> tuple[ModelState | None, MovedArguments | None]:
        """The model's state, if the call trains past the wrapper, and the arguments that a wrapper copied."""
        inputs = call.args, call.kwargs
        if self.follow_calling_wrapper(inputs, call.caller):
            ddp = self.calling_wrapper()
            if ddp is None or PROCESS.wrappers[ddp].live_state() is not None:
                return None, None
            if (
                not ddp.require_backward_grad_sync
                and torch.is_grad_enabled()
                and private.awaits_first_static_step(ddp)
            ):
                ddp.require_backward_grad_sync = True  # until `no_sync` ends
                ddp.reducer.prepare_for_forward()
            return None, MovedArguments(*wrapper_arguments(call.caller, ddp)) if ddp.device_ids else None
        state = None if self.wrapper is None else self.wrapper.live_state()
        return state if state is not None and PROCESS.pre_forward(
            state, inputs, is_forward=False
        ) else None, None

    def calling_wrapper(self) -> DistributedDataParallel | None:
        """The wrapper around this model whose forward is running, if there is one."""
        ddp = private.active_ddp()
        if ddp is None or self._is_closed or ddp in self._unrelated:
            return None
        if (self.wrapper is not None and self.wrapper.ddp() is ddp) or _wraps(ddp, self._model()):
            return ddp
        self.ignore(ddp)
        return None

    def active_wrapper(self) -> "WrapperState | None":
        """None also once the wrapper's group is destroyed, or another wrapper has taken its parameters."""
        return self.wrapper if self.wrapper is not None and self.wrapper.is_active() else None

    def follow_calling_wrapper(self, inputs: object, caller: CallStack) -> bool:
        """Whether a wrapper is calling. One that is new is taken over in the middle of its call."""
        ddp = self.calling_wrapper()
        if ddp is not None:
            is_new = ddp not in PROCESS.wrappers
            wrapper = self.take_over(ddp)
            if is_new:
                wrapper.enter_running_call(ddp, inputs, caller)
        return ddp is not None

    def was_wrapped(self) -> bool:
        """Also one that has not been called yet. To find that takes a search of all objects."""
        if not self._was_wrapped:
            wrappers = instances_of(DistributedDataParallel)
            self._was_wrapped = any(_wraps(ddp, self._model()) for ddp in wrappers if hasattr(ddp, "module"))
        return self._was_wrapped

    def ignore(self, ddp: DistributedDataParallel) -> None:
        self._unrelated.add(ddp)

    def take_over(self, ddp: DistributedDataParallel) -> "WrapperState":
        """Best called before `setup`, so that the wrapper and not the launcher says where the model is."""
        if ddp in PROCESS.wrappers and PROCESS.wrappers[ddp] is self.wrapper:
            return PROCESS.wrappers[ddp]
        self._on_take_over()
        self._was_wrapped = True
        self.release()
        wrapper = self.wrapper = PROCESS.wrappers.get(ddp) or self._new_wrapper_state(ddp)
        self._layout = layout_of(self._model() or ddp, ddp.process_group)
        if ddp.find_unused_parameters and wrapper.live_state() is not None:
            self._reporter.note(REPLACED_SEARCH)
        return wrapper

    def _new_wrapper_state(self, ddp: DistributedDataParallel) -> "WrapperState":
        # Each parameter is exchanged once, so nested wrappers and prepared models give way to this wrapper.
        for other, state in list(PROCESS.wrappers.items()):
            if _wraps(ddp, other.module) or _wraps(other, ddp.module):
                state.release()
        PROCESS.close_owners_of(ddp.module)
        reason = reason_for_stock(self._options) or _reason_to_leave(ddp)
        wrapper = WrapperState(ddp, self._reporter, RankPlacement(self._options, self._reporter))
        PROCESS.wrappers[ddp] = wrapper
        if debug.is_on:
            exchange = f"its own reducer, since {reason}" if reason else "ddpfix's own exchange"
            debug.log(f"{self._reporter.model_name} is inside a DDP wrapper, which runs with {exchange}")
        if reason is not None:
            warn_unsupervised(self._reporter, reason, "the DDP wrapper runs with its own flags.")
            return wrapper
        model, ddp_ref = self._model, wrapper.ddp
        config = ModelConfig(
            weakref.ref(ddp.process_group),
            SyncSettings.from_wrapper(ddp),
            self._reporter,
            self._options.skip,
            may_sync=lambda: getattr(ddp_ref(), SYNC_FLAG, True) and may_sync(model),
            on_unsupported=self._on_unsupported,
            is_wrapped=True,
        )
        wrapper.supervise(ddp, config)
        return wrapper

    def release(self) -> None:
        if self.wrapper is not None:
            self.wrapper.release()
        self.wrapper = None

    def teardown(self) -> None:
        self._is_closed = True
        self.release()

    def is_multi_device(self) -> bool:
        return self._layout is not None

    def describe(self) -> Layout | None:
        return None if self.wrapper is None else self._layout


class WrapperState:
    """One DDP wrapper that ddpfix has met. The engines of all prepared models inside it share this object.

    Under supervision the wrapper keeps its place, its flags and its `no_sync`. Its reducer is turned off, and
    it gets a subclass whose pre-forward and post-forward are the methods here. `release` undoes both.
    """

    def __init__(self, ddp: DistributedDataParallel, reporter: Reporter, placement: RankPlacement) -> None:
        self.ddp = weakref.ref(ddp)
        self._group = weakref.ref(ddp.process_group)
        self._reporter, self._placement = reporter, placement
        self._state: ModelState | None = None  # None while the wrapper's own reducer runs
        # Of the wrapper's running call:
        self._trains = False
        self._moved: MovedArguments | None = None
        self._output_device: torch.device | None = None

    @property
    def group(self) -> dist.ProcessGroup:
        """Only while `is_active`."""
        group = self._group()
        assert group is not None
        return group

    def supervise(self, ddp: DistributedDataParallel, config: ModelConfig) -> None:
        if ddp.device_ids:
            # DDP takes `device` from the parameters, which may be on another rank's GPU.
            if ddp.device.index != ddp.device_ids[0]:
                ddp.device = torch.device(ddp.device_type, ddp.device_ids[0])
            self._placement.move(ddp.module, ddp.device)
        self._state = PROCESS.register(ddp.module, config)
        private.disable_reducer(ddp)
        ddp.__class__ = _supervised_class(ddp.__class__)

    def release(self) -> None:
        """Give the wrapper its own reducer back, and forget it."""
        self._stop_supervising()
        ddp = self.ddp()
        if ddp is not None and PROCESS.wrappers.get(ddp) is self:
            del PROCESS.wrappers[ddp]

    def _stop_supervising(self) -> None:
        state, self._state, ddp = self._state, None, self.ddp()
        if state is not None:
            state.close()
            if ddp is not None:
                ddp.__class__ = type(ddp).__bases__[0]
                private.rebuild_reducer(ddp)

    def live_state(self) -> ModelState | None:
        return self._state if self._state is not None and self._state.is_alive() else None

    def is_active(self) -> bool:
        """Whether the gradients are exchanged for this wrapper, by ddpfix or by its own reducer."""
        if self._state is not None:
            return self._state.is_alive()  # also if the wrapper is freed, which ranks do at different times
        ddp = self.ddp()
        return ddp is not None and PROCESS.wrappers.get(ddp) is self

    def pre_forward(
        self, ddp: DistributedDataParallel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._output_device = self._moved = None
        if ddp.device_ids:
            devices = [tensor.device for tensor in tensors_in((args, kwargs))]
            self._output_device = self._placement.other_ranks_gpu(devices, ddp.device)
            if any(device != ddp.device for device in devices):
                moved_args, moved_kwargs = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
                self._moved = MovedArguments((args, kwargs), (moved_args[0], moved_kwargs[0]))
                args, kwargs = moved_args[0], moved_kwargs[0]
        self._begin_call((args, kwargs))
        return args, kwargs

    def enter_running_call(self, ddp: DistributedDataParallel, inputs: object, caller: CallStack) -> None:
        """In place of `pre_forward`, in the wrapper's first call. It has moved the inputs itself."""
        if ddp.device_ids and self._state is not None:
            given, moved = wrapper_arguments(caller, ddp)
            self._moved = MovedArguments(given, moved)
            devices = [tensor.device for tensor in tensors_in(given)]
            self._output_device = self._placement.other_ranks_gpu(devices, ddp.device)
        self._begin_call(inputs)

    def _begin_call(self, inputs: object) -> None:
        self._trains = self._state is not None and PROCESS.pre_forward(self._state, inputs, is_forward=True)

    def post_forward(self, output: Any) -> Any:
        moved, self._moved = self._moved, None
        if moved is not None:
            moved.write_back()
        if self._trains and self._state is not None:
            PROCESS.post_forward(self._state, output)
        return output if self._output_device is None else move_output(output, self._output_device)

    def join_hook(self, joinable: nn.Module, **settings: Any) -> JoinHook:
        state = self.live_state()
        return JoinHook() if state is None else PROCESS.join_hook(state, joinable, **settings)

    def follow_comm_hook(self, ddp: DistributedDataParallel) -> None:
        """After the script has registered one on the wrapper."""
        hook = private.comm_hook_of(ddp)
        if hook is not None and private.steps_an_optimizer(hook.function):
            self._stop_supervising()
            warn_unsupervised(self._reporter, "an optimizer runs in backward", "the wrapper runs as it did.")
        elif self._state is not None:
            self._state.reduction.set_comm_hook(hook)


_post_forward = uncompiled(PROCESS.post_forward)


def _wraps(ddp: DistributedDataParallel, model: nn.Module | None) -> bool:
    # By the attributes, since `model.module` is another object that shares them.
    return model is not None and any(vars(module) is vars(model) for module in ddp.module.modules())


def _reason_to_leave(ddp: DistributedDataParallel) -> str | None:
    """Why this wrapper has to keep its own reducer, if it has to."""
    if is_shell(ddp.module):
        return "the prepared model around this one is unsupervised"
    if private.is_joining(ddp):
        return "Join began before ddpfix met the wrapper, which ddpfix.prepare(wrapper) would have avoided"
    feature = private.feature_tied_to_own_reducer(ddp)
    return feature and f"the wrapper uses {feature}"


def change_own_class(wrapper: nn.Module, change: Callable[[type], type]) -> None:
    """Give a wrapper another class. The subclass that supervises it, if it has one, stays on top."""
    kind = type(wrapper)
    if _SUPERVISED in vars(kind):
        wrapper.__class__ = _supervised_class(change(kind.__bases__[0]))
    else:
        wrapper.__class__ = change(kind)


@cache
def _supervised_class(plain: Any) -> type:
    """A subclass of the wrapper's class, under the same name, that hands over to its `WrapperState`."""

    def pre_forward(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        return PROCESS.wrappers[self].pre_forward(self, args, kwargs)

    def post_forward(self: DistributedDataParallel, output: Any) -> Any:
        return PROCESS.wrappers[self].post_forward(output)

    def join_hook(self: DistributedDataParallel, **settings: Any) -> JoinHook:
        return PROCESS.wrappers[self].join_hook(self, **settings)

    def register_comm_hook(self: DistributedDataParallel, state: object, hook: Callable[..., Any]) -> None:
        plain.register_comm_hook(self, state, hook)
        PROCESS.wrappers[self].follow_comm_hook(self)

    def reduce_as_plain(self: DistributedDataParallel, protocol: int) -> Any:
        stock = next(each for each in plain.__mro__ if "__reduce_ex__" not in vars(each))
        return object.__new__, (stock,), self.__getstate__()

    methods = {
        _SUPERVISED: True,
        private.PRE_FORWARD: uncompiled(pre_forward),
        private.POST_FORWARD: uncompiled(post_forward),
        "join_hook": join_hook,
        "register_comm_hook": register_comm_hook,
        "__reduce_ex__": reduce_as_plain,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
    }
    return type(plain)(plain.__name__, (plain,), methods)
