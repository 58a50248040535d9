"""ddpfix's own DDP: each rank runs the model on its own batch, and backward averages the gradients.

`DDPEngine.run` has one step in order. Below it are the two other ways into training, then start and stop.
"""

import contextlib
import weakref
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook

from ..batch_norm.ranks import RankBatchNorm
from ..comm import launcher
from ..comm.channel import Channel
from ..epochs.evaluation import WATCH
from ..grad_sync.backward import HOOK_LOCK
from ..grad_sync.keywords import REPLACED_SEARCH, SyncSettings
from ..grad_sync.model_state import ModelConfig, ModelState
from ..grad_sync.no_sync import may_sync
from ..grad_sync.process_state import PROCESS
from ..grad_sync.replaced_models import UNPREPARED_MODEL, shapes_of
from ..reporting import Layout, debug
from ..stack import CallStack
from ..torch_private.reducer import CommHook, on_destroy
from ..unsupported import Unsupported, find_unsupported
from ..utils.compiling import uncompiled
from ..utils.devices import device_of
from ..utils.hooks import HookSet
from .base import Call, Engine, EngineContext
from .external_ddp import ExternalDDPEngine
from .moved_arguments import MovedArguments
from .rank_group import RankGroup, layout_of
from .rank_placement import RankPlacement, move_output
from .single_device import SingleDeviceEngine
from .stock_ddp import StockDDPEngine, broadcast_weights, reason_for_stock


class _Stage(Enum):
    """The engine starts late, so the script can still move the model, shard it, or make its own group."""

    WAITING = auto()  # for the first call or gradient that trains, or while somebody else's DDP has the model
    STARTED = auto()
    CLOSED = auto()  # restored, deleted, or sharded by a framework


class DDPEngine(Engine):
    """Runs the calls of a model on one rank of several. It changes nothing until `setup`.

    At most one thing exchanges the gradients: a `ModelState`, stock DDP, or the wrapper of `external`.
    """

    def __init__(self, model: nn.Module, context: EngineContext) -> None:
        self._model = weakref.ref(model)
        self._context, self._options, self._reporter = context, context.options, context.reporter
        self._settings = SyncSettings.from_keywords(self._options.ddp_kwargs)
        self._group = RankGroup(self._options.ddp_kwargs)
        self._placement = RankPlacement(self._options, self._reporter)
        self._local = SingleDeviceEngine(context, is_rank=True)
        self.external = ExternalDDPEngine(
            model, context, on_take_over=self._stop_for_wrapper, on_unsupported=self._close_as_unsupported
        )
        self._stage = _Stage.WAITING
        self._exchange: ModelState | StockDDPEngine | None = None  # a `ModelState` may come before the start
        self._child_hooks, self._gradient_hooks = HookSet(), HookSet()
        self._layout: Layout | None = None  # kept, since the report outlives the group
        self._is_copy = self._has_had_ranks = False
        self._untrained_shapes = shapes_of(model.parameters())  # empty once training has started
        self._original: ExternalDDPEngine | None = None  # of the model that this one is a deep copy of
        if self._options.sync_batch_norm:
            context.batch_norm = RankBatchNorm(model, self._reporter, _weakly(self._link_for_batch_norm))

    # One step

    def accepts(self, call: Call) -> bool:
        return call.is_batched and self.has_ranks()

    def run(self, call: Call) -> Any:
        given = call.args, call.kwargs
        engine, state, output_device = self._pre_forward(call)
        moved = _pair_with_copies(given, call)
        output = engine.run(call)
        if moved is not None:
            moved.write_back()
        return self._post_forward(output, state, output_device)

    @uncompiled
    def _pre_forward(self, call: Call) -> tuple[Engine, ModelState | None, torch.device | None]:
        """Returns what runs forward, the model's state if the call trains, and where the output goes."""
        WATCH.on_call(call.model, self._reporter, self._options.skip)

        # 1. Put the model and its inputs on this rank's GPU, unless the model is spread over several.
        output_device = None
        if torch.cuda.is_available():
            is_misplaced = self._placement.would_move(call.model, (call.args, call.kwargs))
            if is_misplaced and not self._check_supported(call.model, call.caller):
                return self._local, None, None
            output_device = self._placement.move_call(call)

        # 2. The first call that trains creates the group, if there is none, and registers the model.
        exchange = self._live_exchange()
        if (exchange is None or self._stage is _Stage.WAITING) and self._would_train(call.model):
            exchange = self._start(call.model, call.caller)
        elif exchange is None and call.model.training and not self._is_copy and launcher.has_group():
            # It may learn under `no_grad`, by a rule of its own, and that has to be noticed.
            device = device_of(call.model) or torch.device("cpu")
            self.register_beside(self._group.get(device), device)
        if isinstance(exchange, StockDDPEngine):
            return exchange if exchange.accepts(call) else self._local, None, output_device

        # 3. Broadcast any new weights. Forward has no other collective, so one rank may validate alone.
        inputs = call.args, call.kwargs
        trains = exchange is not None and PROCESS.pre_forward(exchange, inputs, is_forward=call.is_forward)
        return self._local, exchange if trains else None, output_device

    @uncompiled
    def _post_forward(self, output: Any, state: ModelState | None, output_device: torch.device | None) -> Any:
        # 4. Hook the output. From here autograd drives the step, through the hooks of `ProcessState`:
        #    - The first gradient, of the output or of a parameter, queues a callback for the end of backward.
        #    - Each bucket is all-reduced once its gradients are ready, while backward goes on.
        #    - In the callback the ranks tell each other which gradients they have, all-reduce what is left,
        #      and broadcast buffers. `backward()` then returns, with the same gradients on every rank.
        if state is not None:
            PROCESS.post_forward(state, output)
        return output if output_device is None else move_output(output, output_device)

    def has_ranks(self) -> bool:
        """Whether there are other ranks now. A script may make its group after `prepare`, or destroy it."""
        has_ranks = self._stage is not _Stage.CLOSED and self._group.has_several_ranks()
        self._has_had_ranks |= has_ranks
        return has_ranks

    def _live_exchange(self) -> ModelState | StockDDPEngine | None:
        """None also when its group was destroyed, or a wrapper around a larger model took its parameters."""
        return self._exchange if self._exchange is not None and self._exchange.is_alive() else None

    def _would_train(self, model: nn.Module) -> bool:
        if not torch.is_grad_enabled() or launcher.is_waiting_for_framework():
            return False
        if self._is_copy and not model.training and self._stage is _Stage.WAITING:
            return False  # most likely one rank's validation. A backward pass still starts the engine.
        return any(parameter.requires_grad for parameter in model.parameters()) and not self._is_private()

    def _is_private(self) -> bool:
        """As without ddpfix, a copy of what is inside the script's own wrapper belongs to its rank alone."""
        if self._original is not None and not self._original.was_wrapped():
            self._original = None
        return self._original is not None

    def set_original(self, original: "DDPEngine | None") -> None:
        """The engine of the model that this one was copied from. None once the script prepares the copy."""
        self._original = None if original is None else original._original or original.external

    def _link_for_batch_norm(self, device: torch.device) -> Channel | None:
        if (wrapper := self.external.active_wrapper()) is not None:
            group = wrapper.group
        elif self.has_ranks() and not launcher.is_waiting_for_framework():
            group = self._group.get(device)
        else:
            return None
        launcher.check_can_send_from(device, group)
        state = PROCESS.group_state(group)
        state.disable_overlap()
        return state.channel_on(device)

    # Training that does not come through `run`. These hooks are removed when the engine starts.

    def _on_child_call(self, args: tuple[Any, ...]) -> None:
        """The script calls a child directly, as in `model.encoder(x)`."""
        model, caller = self._model(), CallStack()
        if model is None or self.external.follow_calling_wrapper((), caller) or not self.has_ranks():
            return
        if self._placement.would_move(model, args) and self._check_supported(model, caller):
            self._placement.follow_inputs(model, args)
        state = self._start(model, caller) if self._would_train(model) else None
        if isinstance(state, ModelState) and state.is_training_call():
            PROCESS.sync_new_weights(state)
            state.usage.record_bypass()

    def _on_first_gradient(self, parameter: torch.Tensor) -> None:
        """The script has used a weight with no module call at all, as in `x @ model.weight`."""
        if self._is_private():
            return
        self._gradient_hooks.remove()
        model = self._model()
        with HOOK_LOCK:
            state = self._start(model, CallStack()) if model is not None and self.has_ranks() else None
            if isinstance(state, ModelState):
                PROCESS.on_gradient_before_hooks(state, parameter)

    def remove_hooks_on_children(self) -> None:
        self._child_hooks.remove()
        if self._context.batch_norm is not None:
            self._context.batch_norm.remove_hooks()

    # Start and stop

    def setup(self, model: nn.Module, *, is_copy: bool) -> None:
        self._is_copy = is_copy
        with contextlib.ExitStack() as undo:
            undo.callback(self.teardown)
            self._wait_for_gradients(model)
            if not is_copy:
                PROCESS.prepared[self] = None
            if self.has_ranks():
                children = [module for module in model.modules() if module is not model]
                self._child_hooks.on_calls(children, _weakly(self._on_child_call))
                if self._context.batch_norm is not None:
                    self._context.batch_norm.hook_layers()
                if not is_copy:
                    self._placement.at_prepare(model, undo)
                    self._broadcast_at_prepare(model)
                self._layout = layout_of(model, None)
            elif self._options.strategy == "ddp":
                self._reporter.note('strategy="ddp" found one rank at prepare. torchrun starts several.')
            undo.pop_all()

    def _wait_for_gradients(self, model: nn.Module) -> None:
        on_gradient = uncompiled(_weakly(self._on_first_gradient))
        for parameter in model.parameters():
            self._gradient_hooks.on_gradient(parameter, on_gradient)

    def _broadcast_at_prepare(self, model: nn.Module) -> None:
        """As DDP's constructor does, if there is a group already and it can send the weights."""
        device = device_of(model)
        if not launcher.has_group() or device is None:
            return
        group = self._group.get(device)
        if not launcher.can_send_from(device, group):
            return
        if reason_for_stock(self._options) is None:
            PROCESS.run_handshake(self._register(model, group))
        elif self._settings.broadcasts_weights:
            broadcast_weights(model, group)

    def _start(self, model: nn.Module, caller: CallStack) -> ModelState | StockDDPEngine | None:
        """Returns what exchanges the gradients, or None if the model has become unsupported."""
        if self._stage is _Stage.STARTED and self._live_exchange() is not None:
            return self._exchange
        if not self._check_supported(model, caller):
            return None
        # If the script has destroyed one group and made another, drop what belonged to the first.
        self.external.release()
        if isinstance(self._exchange, StockDDPEngine):
            self._stop()
        group, device = self._group.get(device_of(model)), device_of(model) or torch.device("cpu")
        launcher.check_can_send_from(device, group)
        self._placement.warn_of_idle_gpus(device)
        if (reason := reason_for_stock(self._options)) is not None:
            self._start_stock(model, reason)
        else:
            # Register all prepared models: a rank may reach one through a branch that another rank skips.
            for engine in list(PROCESS.prepared):
                if engine is self:
                    self._register(model, group)
                else:
                    engine.register_beside(group, device)
            self._register(model, group).follow_ignored_names()  # a copy is not among those
        self._untrained_shapes = ()
        self._stage, self._layout = _Stage.STARTED, layout_of(model, group)
        self._child_hooks.remove()
        if debug.is_on:
            exchange = f"stock DDP, since {reason}" if reason else "ddpfix's own exchange"
            debug.log(f"{self._reporter.model_name} starts on {self._layout.devices}, with {exchange}")
        return self._live_exchange()

    def _start_stock(self, model: nn.Module, reason: str) -> None:
        stock = StockDDPEngine(model, self._context, reason)
        self._gradient_hooks.remove()
        self._exchange = stock
        on_destroy(stock.ddp.process_group, _weakly(self._on_group_destroyed))
        self.external.ignore(stock.ddp)
        if self._settings.comm_hook is not None:
            stock.ddp.register_comm_hook(*self._settings.comm_hook)

    def register_beside(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """See `PreparedModel`."""
        model = self._model()
        if model is None or self.external.wrapper or self._live_exchange() or not self.has_ranks():
            return
        is_alike = self._group.get(device_of(model)) is group and device_of(model) == device
        if is_alike and reason_for_stock(self._options) is None and find_unsupported(model) is None:
            self._register(model, group)

    def _register(self, model: nn.Module, group: dist.ProcessGroup) -> ModelState:
        if isinstance(state := self._live_exchange(), ModelState):
            return state
        self._gradient_hooks.remove()
        config = ModelConfig(
            weakref.ref(group),
            self._settings,
            self._reporter,
            self._options.skip,
            may_sync=partial(may_sync, self._model),
            on_unsupported=self._close_as_unsupported,
        )
        state = self._exchange = PROCESS.register(model, config)
        on_destroy(group, _weakly(self._on_group_destroyed))
        if self._options.ddp_kwargs.get("find_unused_parameters"):
            self._reporter.note(REPLACED_SEARCH)
        return state

    def _stop(self) -> None:
        self._child_hooks.remove()
        self._gradient_hooks.remove()
        if isinstance(self._exchange, ModelState):
            self._exchange.close()
        self._exchange = None
        if self._stage is _Stage.STARTED:
            self._stage = _Stage.WAITING

    def _on_group_destroyed(self) -> None:
        """Let go of the group, and wait for training again: the script may make another."""
        exchange, model = self._exchange, self._model()
        if exchange is not None and not exchange.is_alive() and model is not None:
            self._stop()
            self._wait_for_gradients(model)

    def _stop_for_wrapper(self) -> None:
        self._stop()
        self._group.record_use()
        self._untrained_shapes = ()

    def _check_supported(self, model: nn.Module, caller: CallStack) -> bool:
        """Frameworks shard or spread a model after `prepare`. If one has, this closes the engine."""
        unsupported = None if self._stage is _Stage.CLOSED else find_unsupported(model, caller)
        if unsupported is not None and not unsupported.is_whole:
            self._close_as_unsupported(unsupported)
        return self._stage is not _Stage.CLOSED

    def _close_as_unsupported(self, unsupported: Unsupported) -> None:
        self.teardown()
        self._layout = Layout(devices="")
        self._reporter.add(unsupported.finding())

    def before_saving(self, model: nn.Module) -> None:
        """The file gets the plain model. A wrapper of the script's own is saved with it, and still works."""
        if self.has_ranks() and self.external.wrapper is None:
            self._watch_for_replacement(shapes_of(model.parameters()))

    def _watch_for_replacement(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        if self._has_had_ranks and not self._is_copy and UNPREPARED_MODEL.name not in self._options.skip:
            PROCESS.replaced.add(shapes, self._reporter)
            PROCESS.update_global_hooks()

    def teardown(self) -> None:
        if self._model() is not None:
            PROCESS.replaced.discard(self._reporter)
            PROCESS.update_global_hooks()
        elif self._stage is not _Stage.CLOSED:
            self._watch_for_replacement(self._untrained_shapes)
        self._stage = _Stage.CLOSED
        PROCESS.prepared.pop(self, None)
        self._stop()
        self.remove_hooks_on_children()
        self._context.batch_norm = None
        self.external.teardown()

    def is_multi_device(self) -> bool:
        return self._has_had_ranks

    def describe(self) -> Layout | None:
        return self._layout

    # For `WrapperInterface`

    def process_group(self, model: nn.Module) -> dist.ProcessGroup:
        return self._group.get(device_of(model))

    def register_comm_hook(self, hook: CommHook) -> None:
        if self._settings.comm_hook is not None:
            raise RuntimeError("register_comm_hook can only be called once for a model.")
        if isinstance(self._exchange, StockDDPEngine):
            self._exchange.ddp.register_comm_hook(*hook)
        elif self._exchange is not None:
            self._exchange.reduction.set_comm_hook(hook)
        self._settings.comm_hook = hook

    def join_hook(self, model: nn.Module, **settings: Any) -> JoinHook:
        """Starts the engine, since a rank that has no batch at all makes no call."""
        if self.has_ranks():
            self._placement.before_joining(model)
            self._start(model, CallStack())
        exchange = self._live_exchange()
        if isinstance(exchange, StockDDPEngine):
            return exchange.ddp.join_hook(**settings)
        return JoinHook() if exchange is None else PROCESS.join_hook(exchange, model, **settings)


@uncompiled
def _pair_with_copies(given: tuple[Any, Any], call: Call) -> MovedArguments | None:
    is_same = given[0] is call.args and given[1] is call.kwargs
    return None if is_same else MovedArguments(given, (call.args, call.kwargs))


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook on a child, a parameter or a group, which may outlive the model and must not hold it."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        return None if (alive := reference()) is None else alive(*args)

    return call
