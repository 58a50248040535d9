"""This process's view of all supervised models: one backward pass may reach several, in several groups."""

from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..comm import launcher
from ..torch_private import reducer as private
from ..utils.compiling import uncompiled
from .backward import Backward
from .group_state import GroupState
from .join import ModelJoinHook
from .model_state import ModelState, Terms, owners_within
from .unexchanged import warn_of_unexchanged_step


class ProcessState:
    def __init__(self) -> None:
        self._teams: dict[Any, GroupState] = {}  # a team lasts as long as its group, on every rank alike
        self._shadows: dict[ModelState, ModelJoinHook] = {}
        self._backward: Backward | None = None
        self._reached: list[ModelState] = []
        self._collectives_before: dict[GroupState, int] = {}
        self._step_hook: Any = None

    def enlist(self, root: nn.Module, terms: Terms) -> ModelState:
        """Local: the other ranks hear of the member when it is first needed."""
        for team in [team for group, team in self._teams.items() if not launcher.is_alive(group)]:
            for member in list(team.members):
                member.close()
            del self._teams[team.group]
        if terms.group not in self._teams:
            self._teams[terms.group] = GroupState(terms.group)
        member = ModelState(root, terms, self)
        self._teams[terms.group].members.append(member)
        if self._step_hook is None:
            self._step_hook = register_optimizer_step_post_hook(self._optimizer_stepped)
        return member

    def dismiss(self, member: ModelState) -> None:
        team = self._teams.get(member.terms.group)
        if team is not None and member in team.members:
            team.members = [each for each in team.members if each is not member]
        self._shadows.pop(member, None)
        if self._step_hook is not None and not self._members():
            self._step_hook.remove()
            self._step_hook = None

    def evict_from(self, root: nn.Module) -> None:
        """Somebody else's DDP now exchanges all of these parameters."""
        for member in owners_within(root):
            member.close()

    def align(self, member: ModelState) -> None:
        self._forget_failed_pass()
        if member.needs_handshake and not member.is_closed:
            self._team_of(member).align(member)

    def shadow(self, member: ModelState, joinable: nn.Module, **settings: Any) -> ModelJoinHook:
        """The member's hook for `Join`."""
        member.refresh()
        self.align(member)
        self._shadows[member] = ModelJoinHook(
            member, joinable, self._team_of(member), self._shadows, **settings
        )
        return self._shadows[member]

    def call_began(self, member: ModelState) -> None:
        self._forget_failed_pass()
        shadows = self._active_shadows(self._team_of(member)) if self._shadows else []
        for shadow in shadows:
            shadow.call_began()
        # A rank that has run out of batches answers only at the end of backward.
        if not shadows and (member.unequal or member.slot is None):
            self.align(member)

    def gradient_came(self, member: ModelState, through_output: bool) -> None:
        self._forget_failed_pass(keeping=None if through_output else member)
        if member not in self._reached:
            self._begin(member, through_output)
        if member.is_syncing and sum(bool(team.members) for team in self._teams.values()) == 1:
            # Across groups there is no common order, so there the buckets wait for the end.
            self._team_of(member).send_complete_buckets()

    def first_gradient_came(self, member: ModelState, parameter: torch.Tensor) -> None:
        """For a member that was enlisted in the middle of a pass, too late for its hooks to see this one."""
        self.gradient_came(member, through_output=True)
        member.count_arrival(parameter)

    def _begin(self, member: ModelState, through_output: bool) -> None:
        if not launcher.is_alive(member.terms.group):
            member.close()
            return
        if self._backward is None:
            self._backward = Backward(self._backward_ended)
        self._reached.append(member)
        if not through_output:
            member.reduction.ready.forget_earlier_passes()
        member.begin_pass()
        team = self._team_of(member)
        if member.is_syncing and team not in self._collectives_before:
            for shadow in self._active_shadows(team):
                shadow.exchange_began()
            self._collectives_before[team] = private.collectives_so_far(team.group)

    def _backward_ended(self) -> None:
        teams = sorted(self._collectives_before, key=lambda team: team.group.group_name)
        try:
            with torch.no_grad():
                for team in teams:
                    self._exchange(team)
        finally:
            self._end_pass()
        for team in teams:
            team.report()

    def _exchange(self, team: GroupState) -> None:
        members = [member for member in self._reached if member.is_syncing and member in team.members]
        if not members:
            return
        is_quiet = not any(member.reduction.is_in_flight for member in team.members)
        if is_quiet and private.collectives_so_far(team.group) != self._collectives_before[team]:
            for member in members:
                member.has_own_collectives = True
        # What passes under no_sync gave another model is due too, though this pass did not reach it.
        for member in team.members:
            if member not in self._reached and member.is_due:
                member.refresh()
                members.append(member)
        active = team.exchange(members)
        for shadow in self._active_shadows(team):
            shadow.exchange_ended(active)

    def _forget_failed_pass(self, keeping: ModelState | None = None) -> None:
        if self._backward is not None and not self._backward.goes_on():
            self._end_pass(keeping)
            for member in self._members():  # it got further on some ranks than on others
                member.sync.forget_forwards()

    def _end_pass(self, keeping: ModelState | None = None) -> None:
        """`keeping`: the member whose newest gradient belongs to the next pass."""
        reached, self._reached, self._backward, self._collectives_before = self._reached, [], None, {}
        for member in reached:
            newest = member.reduction.ready.log[-1:] if member is keeping else []
            member.end_pass()
            member.reduction.ready.log += newest

    def _team_of(self, member: ModelState) -> GroupState:
        return self._teams[member.terms.group]

    def _members(self) -> list[ModelState]:
        return [member for team in self._teams.values() for member in team.members]

    def _active_shadows(self, team: GroupState) -> list[ModelJoinHook]:
        return [shadow for shadow in self._shadows.values() if shadow.team is team and shadow.is_active]

    @uncompiled
    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        if not private.is_in_backward():
            for member in self._members():
                warn_of_unexchanged_step(member, optimizer)


supervisor = ProcessState()
