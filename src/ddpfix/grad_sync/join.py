"""torch's `Join`: a rank that has run out of batches goes on answering the others' exchanges."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from ..comm import collectives
from ..torch_private.reducer import is_joining, throws_when_one_joins
from . import buffers
from .group_state import GroupState
from .model_state import ModelState


class ModelJoinHook(JoinHook):
    """`Join` counts one round for each exchange, so passes under `no_sync` need no answer."""

    def __init__(
        self,
        member: ModelState,
        joinable: nn.Module,
        team: GroupState,
        shadows: "dict[ModelState, ModelJoinHook]",
        *,
        divide_by_initial_world_size: bool = True,
        **settings_of_other_joinables: Any,
    ) -> None:
        self.team = team
        self._member, self._joinable, self._shadows = member, weakref.ref(joinable), shadows
        self._counts_joined_ranks = divide_by_initial_world_size
        self._step_seen = member.step

    @property
    def is_active(self) -> bool:
        return is_joining(self._joinable())

    def call_began(self) -> None:
        # This option exists for collectives in forward, which must not start without every rank.
        if throws_when_one_joins(self._joinable()):
            self.exchange_began()

    def exchange_began(self) -> None:
        joinable: Any = self._joinable()
        Join.notify_join_context(joinable)

    def exchange_ended(self, active: list[int]) -> None:
        was_exchanged, self._step_seen = self._member.step != self._step_seen, self._member.step
        if was_exchanged and not self._counts_joined_ranks and len(active) < self.team.group.size():
            for parameter in self._member.params.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(self.team.group.size() / len(active))

    def main_hook(self) -> None:
        shadows = [
            shadow for shadow in self._shadows.values() if shadow.team is self.team and shadow.is_active
        ]
        if self is not shadows[0]:  # one exchange serves all models
            return
        # This rank adds nothing, but it gets the average: a sharded optimizer steps on it.
        for member in self.team.members:
            for parameter in member.params.parameters:
                parameter.grad = None
        with torch.no_grad():
            active = self.team.exchange([self._member], has_joined=True)
            for shadow in shadows:
                shadow.exchange_ended(active)
        self.team.report()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Everyone takes the model of a rank that trained to the end."""
        member, root = self._member, self._member.root()
        self._shadows.pop(member, None)
        named = (
            buffers.named_buffers(root)
            if root is not None and member.terms.settings.broadcasts_buffers
            else {}
        )
        answers = self.team.channel_for(member).gather(
            (is_last_joiner, buffers.describe(named)), "the end of Join"
        )
        source = [is_last for is_last, _ in answers].index(True)
        shared = [named[name] for name in buffers.in_common([described for _, described in answers])]
        weights = list(filter(collectives.is_plain, member.params.parameters))
        collectives.broadcast([*weights, *shared], source, self.team.group, member.params.device)
