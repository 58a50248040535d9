"""All process-wide state of the gradient exchange, and the hooks of one step in the order that they run."""

import weakref
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..comm import launcher
from ..torch_private import reducer as private
from ..utils.autograd import nodes_behind
from ..utils.compiling import uncompiled
from ..utils.devices import is_capturing
from ..utils.trees import tensors_in
from .backward import HOOK_LOCK, BackwardPass, run_in_backward
from .first_uses import TensorWatcher
from .group_state import GroupState
from .join import ModelJoinHook
from .model_state import ModelConfig, ModelState
from .phase import Phase
from .replaced_models import ReplacedModels
from .zero_loss import BackwardInterceptor, is_new_zero


class PreparedModel(Protocol):
    """The engine of a prepared model, which may not have begun to train."""

    def register_beside(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Another model begins to train. Register this one too, if it has the same group and device."""


class ProcessState:
    """What the models of one process share. There is one instance, `PROCESS`, and the exchange has no other.

    It exists because one backward pass may reach several models, in several groups, and ends only once. It
    keeps no model alive. While any model is registered, it has hooks on all optimizers and on `backward`.
    """

    def __init__(self) -> None:
        self._groups: dict[dist.ProcessGroup, GroupState] = {}
        # Who exchanges each parameter, by its id. Prepared models may share parameters, or hold one another.
        self.owners: dict[int, ModelState] = {}
        # In the order of `prepare`, which is the same on every rank. Deep copies are left out, since one may
        # exist on one rank only.
        self.prepared: weakref.WeakKeyDictionary[PreparedModel, None] = weakref.WeakKeyDictionary()
        # The `WrapperState` of each DDP wrapper that an engine has met. One may hold several models.
        self.wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, Any] = weakref.WeakKeyDictionary()
        # The parameters whose class is swapped until their next use, to find the line that uses them.
        self.watcher = TensorWatcher()
        self.replaced = ReplacedModels()
        self.unused_numbers = count()
        self._global_hooks: list[RemovableHandle | BackwardInterceptor] = []
        self._passes = 0  # that have reached a model
        self._enclosing_nodes: list[Node] = []  # those that are running a nested pass

        # The backward pass that is running, or that raised.
        self._backward: BackwardPass | None = None
        self._reached: list[ModelState] = []
        # The groups that it will exchange in, with their count of collectives when it first reached them.
        self._collectives_before: dict[GroupState, int] = {}

    # One step, in order. An engine calls the first two, and autograd and the optimizer call the others.

    def pre_forward(self, model: ModelState, inputs: object, *, is_forward: bool) -> bool:
        """1. Before each call. True if the call trains, and `post_forward` has to follow."""
        model.count_call()
        if not model.is_training_call():
            return False
        self.sync_new_weights(model, may_wait=not model.may_run_on_one_rank(is_forward))
        model.pre_forward(inputs, is_forward)
        return True

    def post_forward(self, model: ModelState, output: object) -> None:
        """2. Hook the outputs: this rank may give no parameter a gradient, and still has to take part."""
        nodes = {tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None}
        call = model.post_forward(output, has_graph=bool(nodes))
        for node in nodes:
            node.register_prehook(partial(self._on_output_gradient, model, call))

    @uncompiled
    def _on_output_gradient(self, model: ModelState, call: int, gradients: object) -> None:
        """3a. Backward has reached an output of the model."""
        with HOOK_LOCK:
            model.on_output_gradient(call)
            if private.is_full_backward() and model.phase is not Phase.CLOSED:
                self._on_gradient(model, is_logged=False)
                model.usage.record_output_gradient()

    @uncompiled
    def on_parameter_gradient(self, model: ModelState) -> None:
        """3b. A parameter's gradient is ready, and it is the pass's first or may complete a bucket.

        Only this hook launches the buckets that are ready. See [Note: Threads of backward].
        """
        self._on_gradient(model, is_logged=True)
        if model.phase is not Phase.BACKWARD or not model.reduction.has_early_left:
            return
        # Across groups there is no common order, so there the buckets wait. See [Note: Order of collectives].
        if len(self._groups) == 1 or len(self._groups_in_use()) == 1:
            self._groups[model.config.group].launch_ready_buckets(model.params.device)

    def _on_gradient(self, model: ModelState, *, is_logged: bool) -> None:
        """4. The pass has reached this model. `is_logged`: the model's newest logged gradient led here."""
        self._end_failed_pass(keep_newest_of=model if is_logged else None)
        if model not in self._reached:
            self._pre_backward(model, is_logged)

    def _pre_backward(self, model: ModelState, is_logged: bool) -> None:
        """5. Once in a pass for each model that it reaches. The first of them queues `_post_backward`."""
        if not launcher.is_alive(model.config.group):
            model.close()
            return
        if self._backward is None:
            self._backward = BackwardPass(self._post_backward, self._enclosing_nodes)
        self._reached.append(model)
        self._passes += 1
        if is_logged:
            model.reduction.ready.forget_earlier_passes()
        model.pre_backward()
        group = self._groups[model.config.group]
        if model.phase is Phase.BACKWARD and group not in self._collectives_before:
            for hook in group.active_join_hooks():
                hook.notify_joined_ranks()
            self._collectives_before[group] = private.collectives_so_far(group.group)

    def _post_backward(self) -> None:
        """6. The outermost pass has ended. All ranks have the same gradients when this returns."""
        groups = sorted(self._collectives_before, key=attrgetter("group.group_name"))
        try:
            with torch.no_grad():
                for group in groups:
                    self._exchange(group)
        finally:
            self._end_pass()
        for group in groups:
            group.report_findings()

    def _exchange(self, group: GroupState) -> None:
        models = [each for each in self._reached if each.phase is Phase.BACKWARD and each in group.models]
        if not models:
            return
        # Collectives that were not our buckets must be the model's own.
        had_collectives = private.collectives_so_far(group.group) != self._collectives_before[group]
        if had_collectives and not any(model.reduction.is_in_flight for model in group.models):
            for model in models:
                model.reduction.disable_overlap()
        # Passes under `no_sync` may have given gradients to a model that this pass did not reach.
        for model in group.models:
            if model not in self._reached and model.has_gradients_to_exchange():
                model.refresh()
                models.append(model)
        group.exchange(models)

    def _end_pass(self, keep_newest_of: ModelState | None = None) -> None:
        reached, self._reached, self._backward, self._collectives_before = self._reached, [], None, {}
        for model in reached:
            model.post_backward(keep_newest=model is keep_newest_of)

    @uncompiled
    def _pre_optimizer_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        if not private.is_in_backward():
            for group in list(self._groups.values()):
                for model in group.models:
                    model.pre_optimizer_step(optimizer)

    @uncompiled
    def _post_optimizer_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        """7. After the step and not before it, since Lightning runs backward inside `step(closure)`."""
        if not private.is_in_backward():
            for group in list(self._groups.values()):
                for model in group.models:
                    model.post_optimizer_step(optimizer)
            if self.replaced and launcher.has_several_ranks():
                self.replaced.check(optimizer, self.owners)

    # Other ways into a step

    @uncompiled
    def _on_other_backward(self, losses: object) -> None:
        """A pass has reached no model. If it stands for a batch with no targets, the other ranks wait."""
        if private.is_in_backward() or is_capturing() or not is_new_zero(losses):
            return
        groups = self._groups_in_use()
        models = [model for group in groups for model in group.models if model.has_unused_forward()]
        models = models or [model for group in groups for model in group.expected_models()]

        def reach_models(gradient: torch.Tensor) -> None:
            for model in models:
                model.forget_unused_forwards()
                self._on_gradient(model, is_logged=False)

        if models:
            run_in_backward(reach_models)

    def on_no_gradient(self, node: Node) -> None:
        """Backward sends no gradient past `node` on this rank. The models behind it still have to take part.

        Whether autograd then calls their parameters' hooks depends on the version of torch.
        """
        if private.is_full_backward():
            leaves = (id(each.variable) for each in nodes_behind([node]) if hasattr(each, "variable"))
            with HOOK_LOCK:
                for model in dict.fromkeys(filter(None, map(self.owners.get, leaves))):
                    self._on_gradient(model, is_logged=False)

    def sync_new_weights(self, model: ModelState, *, may_wait: bool = True) -> None:
        """Before weights are used for training: make those that are new equal on all ranks.

        Without `may_wait`, that is left to the end of backward.
        """
        root = model.root()
        if root is not None and model.params.has_new_parameters(root):
            model.refresh()
        if model.phase is Phase.CLOSED:
            return
        self._end_failed_pass()
        join_hooks = self._groups[model.config.group].active_join_hooks()
        for hook in join_hooks:
            hook.pre_forward()
        # A rank that has joined answers only at the end of backward, so under `Join` the handshake waits.
        is_due = model.handshake.unsynced or model.handshake.model_id is None
        if is_due and may_wait and not join_hooks and not is_capturing():
            self.run_handshake(model)

    def run_handshake(self, model: ModelState) -> None:
        """A collective, unless the ranks have agreed on the model's present parameters already."""
        self._end_failed_pass()
        if model.handshake.is_pending and model.phase is not Phase.CLOSED:
            self._groups[model.config.group].run_handshake(model)

    def on_gradient_before_hooks(self, model: ModelState, parameter: torch.Tensor) -> None:
        """For a model that was registered in the middle of a pass, when this gradient was ready already."""
        self._on_gradient(model, is_logged=False)
        model.reduction.mark_ready(parameter)

    def join_hook(self, model: ModelState, joinable: nn.Module, **settings: Any) -> JoinHook:
        """A collective: the handshake has to come before any rank can join."""
        model.refresh()
        self.run_handshake(model)
        group = self._groups[model.config.group]
        hook = ModelJoinHook(model, joinable, group, **settings)
        group.add_join_hook(model, hook)
        return hook

    def _end_failed_pass(self, keep_newest_of: ModelState | None = None) -> None:
        """A pass that raises never calls `_post_backward`, so the next forward or backward cleans up."""
        if self._backward is None or self._backward.is_running():
            return
        self._end_pass(keep_newest_of)
        # It may have reached a model on some ranks only, and all must decide alike about the next pass.
        for group in self._groups.values():
            for model in group.models:
                model.forget_forwards()

    # Which models there are

    def group_state(self, group: dist.ProcessGroup) -> GroupState:
        """Not a collective. The state lasts until the script destroys the group."""
        if group not in self._groups:
            self._close_destroyed_groups()
            self._groups[group] = GroupState(group)
            private.on_destroy(group, self._close_destroyed_groups)
        return self._groups[group]

    def _close_destroyed_groups(self) -> None:
        for group in [group for group in self._groups if not launcher.is_alive(group)]:
            if self._groups[group] in self._collectives_before:  # a backward pass raised
                self._end_pass()
            self._groups[group].close()
            del self._groups[group]

    def register(self, root: nn.Module, config: ModelConfig) -> ModelState:
        """Not a collective: the other ranks learn of the model at its first handshake."""
        model = ModelState(root, config, self)
        self.group_state(config.group).add(model)
        self.update_global_hooks()
        return model

    def unregister(self, model: ModelState) -> None:
        """Only `ModelState.close` calls this."""
        if model.config.group in self._groups:
            self._groups[model.config.group].remove(model)
        self.update_global_hooks()

    def update_global_hooks(self) -> None:
        """They exist only while a model is registered, or may be replaced by one that is not prepared."""
        if not self._groups_in_use() and not self.replaced:
            while self._global_hooks:
                self._global_hooks.pop().remove()
        elif not self._global_hooks:
            self._global_hooks = [
                register_optimizer_step_pre_hook(self._pre_optimizer_step),
                register_optimizer_step_post_hook(self._post_optimizer_step),
                BackwardInterceptor(lambda: self._passes, self._on_other_backward, self._enclosing_nodes),
            ]

    def claim(self, model: ModelState) -> None:
        self.owners.update(dict.fromkeys(map(id, model.params.parameters), model))

    def release(self, model: ModelState) -> None:
        for parameter in model.params.parameters:
            self.owners.pop(id(parameter), None)

    def close_owners_of(self, root: nn.Module) -> None:
        """Stop exchanging the parameters of `root`, since a DDP wrapper around it now does."""
        for model in {self.owners[id(each)] for each in root.parameters() if id(each) in self.owners}:
            model.close()

    def _groups_in_use(self) -> list[GroupState]:
        return [group for group in self._groups.values() if group.models]


PROCESS = ProcessState()
