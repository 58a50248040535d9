"""torch's `Join`: a rank that has run out of batches goes on taking part in the others' exchanges."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from ..comm import collectives
from ..comm.channel import END_OF_JOIN
from ..reporting import debug
from ..torch_private.reducer import is_joining, throws_when_one_joins
from . import buffers
from .model_state import ModelState

if TYPE_CHECKING:
    from .group_state import GroupState


class ModelJoinHook(JoinHook):
    """One model's hook for `Join`.

    On a rank that has joined, `Join` calls `main_hook` once for each notification from the ranks that still
    train. Those notify once for each exchange, so a pass under `no_sync` needs no collective in answer.
    """

    def __init__(
        self,
        model: ModelState,
        joinable: nn.Module,
        group: "GroupState",
        *,
        divide_by_initial_world_size: bool = True,
        **settings_of_other_joinables: Any,
    ) -> None:
        """`joinable` is what `Join` was given: the prepared model, or a wrapper around it."""
        self._model, self._joinable, self._group = model, weakref.ref(joinable), group
        self._counts_joined_ranks = divide_by_initial_world_size
        self._last_step = model.step
        self._own_gradients: dict[
            torch.Tensor, torch.Tensor | None
        ] = {}  # as they were when this rank joined

    @property
    def is_active(self) -> bool:
        return is_joining(self._joinable())

    # On a rank that still trains

    def pre_forward(self) -> None:
        # This option exists for collectives in forward, which must not start without every rank.
        if throws_when_one_joins(self._joinable()):
            self.notify_joined_ranks()

    def notify_joined_ranks(self) -> None:
        if debug.is_on:
            debug.log(f"all-reduce: {self._model.label()}, telling Join that this rank still trains")
        joinable: Any = self._joinable()
        Join.notify_join_context(joinable)

    def post_exchange(self, active: list[int]) -> None:
        """The exchange divides by all ranks. Correct that if only the `active` ones are to count."""
        was_exchanged, self._last_step = self._model.step != self._last_step, self._model.step
        size = self._group.group.size()
        if was_exchanged and not self._counts_joined_ranks and len(active) < size:
            for parameter in self._model.params.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(size / len(active))

    # On a rank that has joined

    def main_hook(self) -> None:
        if self is not self._group.active_join_hooks()[0]:  # one exchange serves all models of the group
            return
        # This rank adds nothing, but it gets the average: a sharded optimizer steps on it.
        for model in self._group.models:
            for parameter in model.params.parameters:
                if parameter not in self._own_gradients:
                    gradient = parameter.grad
                    if gradient is not None and model.config.settings.as_views:
                        gradient = gradient.clone()  # the bucket is about to be filled again
                    self._own_gradients[parameter] = gradient
                parameter.grad = None
        with torch.no_grad():
            self._group.exchange([self._model], has_joined=True)
        self._group.report_findings()

    def post_hook(self, is_last_joiner: bool) -> None:
        """When all ranks have joined: broadcast the model from one that trained to the end."""
        model, root = self._model, self._model.root()
        self._group.remove_join_hook(model)
        # The script may zero gradients after each step only, and would add the last average to its next one.
        while self._own_gradients:
            parameter, gradient = self._own_gradients.popitem()
            parameter.grad = gradient
        named = {}
        if root is not None and model.config.settings.broadcasts_buffers:
            named = buffers.named_buffers(root)
        answers = self._group.channel(model).all_gather(
            (is_last_joiner, buffers.specs_of(named)), "which rank joined last", END_OF_JOIN
        )
        source = [is_last for is_last, _ in answers].index(True)
        shared = [named[name] for name in buffers.in_common([specs for _, specs in answers])]
        tensors = [*filter(collectives.can_broadcast, model.params.parameters), *shared]
        what = f"{model.label()}, the final weights"
        collectives.broadcast(tensors, source, model.config.group, model.params.device, what)
