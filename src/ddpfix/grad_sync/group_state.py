"""All supervised models of one process group, and the one order in which their collectives leave.

While backward runs, a rank sends a prefix of a sequence of buckets that all ranks derive from the same
history. When it ends, the ranks meet, catch up with the one that sent most, and finish model by model.
"""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..comm.channel import Channel
from ..reporting import Finding
from . import handshake
from .model_state import ModelState
from .rules import NO_HOST_GROUP
from .status import Status

_START = "the start of training"
_END = "the end of backward"
_REMEMBERED_PASSES = 3  # enough for two passes of a discriminator and one of its generator
_MAX_HISTORIES = 256

Slots = tuple[int, ...]


class Note(NamedTuple):
    """What a rank brings to a meeting."""

    occasion: str
    present: Slots
    in_flight: Slots
    spoiled: Slots
    changed: Slots
    has_new_model: bool
    has_joined: bool
    statuses: dict[int, Status]


class GroupState:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.members: list[ModelState] = []
        self._channel: Channel | None = None
        self._slots = count()
        self._history: tuple[Slots, ...] = ()
        self._followers: dict[tuple[Slots, ...], Slots] = {}
        self._expected: Slots = ()
        self._has_several = False
        self._findings: list[tuple[ModelState, Finding]] = []

    def channel_for(self, member: ModelState) -> Channel:
        if self._channel is None:
            self._channel = Channel(self.group, member.params.device)
            if not self._channel.is_on_host:
                self._findings.append(
                    (member, NO_HOST_GROUP.finding(action="the model's own group is used."))
                )
        return self._channel

    def align(self, member: ModelState) -> None:
        """Outside backward: admit the member, or its new parameters."""
        notes = self._meet(_START, [member], has_joined=False)
        # Where only this rank has news, the others are ending a backward pass, and hear it when we do.
        if all(note.occasion == _START for note in notes):
            with torch.no_grad():
                self._settle(notes, [member])
        self.report()

    def send_complete_buckets(self) -> None:
        if not any(member.has_own_collectives for member in self.members):
            self._send_ahead(only_complete=True)

    def exchange(self, members: list[ModelState], *, has_joined: bool = False) -> list[int]:
        """Average the gradients of every model that any rank reached. Returns the ranks still at work."""
        channel = self.channel_for(members[0])
        self._send_ahead(only_complete=False, is_shadow=has_joined)
        notes, members = self._agree(members, has_joined)
        active = [rank for rank, note in enumerate(notes) if not note.has_joined]
        for member in members:
            statuses = [note.statuses[_slot(member)] for note in notes]
            self._findings += [(member, finding) for finding in member.complete(statuses, channel, active)]
        self._foresee(tuple(map(_slot, members)), notes)
        return active

    def _send_ahead(self, *, only_complete: bool, is_shadow: bool = False) -> None:
        if self._channel is None or not self._channel.is_on_host:
            return
        if any(member.reduction.is_spoiled for member in self.members):
            return
        for slot in self._expected:
            member = self._member_at(slot)
            if member is None:
                return
            reduction = member.reduction
            if reduction.has_early_buckets:
                if not (member.is_syncing or (is_shadow and not self._has_several)):
                    return
                reduction.send_complete_buckets() if only_complete else reduction.catch_up(is_spoiled=False)
                if reduction.has_early_buckets:
                    return

    def _agree(self, reached: list[ModelState], has_joined: bool) -> tuple[list[Note], list[ModelState]]:
        """Meet until every rank has given the status of the same models. Once, as a rule."""
        members = [] if has_joined else reached
        while True:
            notes = self._meet(_END, members, has_joined, reached[0])
            if any(note.occasion != _END for note in notes):
                continue
            slots = list(dict.fromkeys(chain.from_iterable(note.statuses for note in notes)))
            self._check_presence(slots, notes)
            wanted = [member for member in map(self._member_at, slots) if member is not None]
            if not self._settle(notes, members) and all(len(note.statuses) == len(slots) for note in notes):
                return notes, wanted
            for member in wanted:
                if member not in members:
                    member.refresh()
                    members = [*members, member]

    def _meet(
        self, occasion: str, members: Sequence[ModelState], has_joined: bool, host: ModelState | None = None
    ) -> list[Note]:
        known = {member.slot: member for member in self.members if member.slot is not None}
        concerned = {
            member.slot: member for member in members if member.slot in known and member.slot is not None
        }
        note = Note(
            occasion,
            present=tuple(known),
            in_flight=tuple(slot for slot, member in known.items() if member.reduction.is_in_flight),
            spoiled=tuple(slot for slot, member in known.items() if member.reduction.is_spoiled),
            changed=tuple(slot for slot, member in concerned.items() if member.needs_handshake),
            has_new_model=any(member.slot is None and not member.is_closed for member in members),
            has_joined=has_joined,
            statuses={slot: member.status() for slot, member in concerned.items() if occasion == _END},
        )
        return self.channel_for(host or members[0]).gather(note, occasion)

    def _settle(self, notes: list[Note], needed: Sequence[ModelState]) -> bool:
        """Bring the group's queue of collectives level, and agree on changes. Whether there were any."""
        channel, occasion = self.channel_for(self.members[0]), notes[0].occasion
        changed = sorted({slot for note in notes for slot in note.changed})
        has_new_model = any(note.has_new_model for note in notes)
        agreement: handshake.Agreement = []
        if changed or has_new_model:
            self._check_presence(changed, notes)
            known = [member for member in map(self._member_at, changed) if member is not None]
            new = [member for member in self.members if member.slot is None and has_new_model]
            for member in known + new:
                member.refresh()
            agreement = handshake.agree(
                known, [each for each in new if not each.is_closed], needed, channel, occasion
            )
        spoiled = {slot for note in notes for slot in note.spoiled}.union(changed)
        in_flight = {slot for note in notes for slot in note.in_flight}
        for slot in dict.fromkeys(chain(self._expected, sorted(spoiled))):
            if (sender := self._member_at(slot)) is not None:
                if slot in in_flight:
                    sender.reduction.catch_up(slot in spoiled)
                if slot in spoiled:
                    self._drop_buckets(sender)
        for member, offers in agreement:
            self._findings += [
                (member, finding) for finding in handshake.sync_module_states(member, offers, channel)
            ]
            if member.slot is None:
                member.slot = next(self._slots)
        return bool(agreement)

    @staticmethod
    def _drop_buckets(member: ModelState) -> None:
        reduction = member.reduction
        has_lost_gradients = not reduction.is_spoiled and reduction.buckets and reduction.buckets.consumed
        reduction.drop_buckets()
        if has_lost_gradients:
            raise RuntimeError(
                "ddpfix: another rank's backward pass failed, or its parameters changed, while this rank's "
                "gradients were on their way. With gradient_as_bucket_view=True there is no copy to send "
                "again: leave that keyword out."
            )

    def _check_presence(self, slots: Sequence[int], notes: list[Note]) -> None:
        for position, note in enumerate(notes):
            if not set(slots) <= set(note.present):
                raise RuntimeError(
                    f"ddpfix: rank {dist.get_global_rank(self.group, position)} has deleted or restored a "
                    "model that another rank still trains. Do that on all ranks, or on none."
                )

    def _foresee(self, slots: Slots, notes: list[Note]) -> None:
        """Which models the next pass will reach, and in which order. A wrong guess only delays buckets."""
        if len(self._followers) >= _MAX_HISTORIES:
            self._followers.clear()
        self._followers[self._history] = slots
        self._history = (*self._history, slots)[-_REMEMBERED_PASSES:]
        self._expected = self._followers.get(self._history, slots)
        self._has_several = any(len(note.present) > 1 for note in notes)
        if self._has_several:
            # A comm hook may block until all ranks call it, and one of them may never reach this model.
            members = map(self._member_at, self._expected)
            self._expected = tuple(
                _slot(each) for each in members if each and each.terms.settings.comm_hook is None
            )

    def _member_at(self, slot: int) -> ModelState | None:
        return next((member for member in self.members if member.slot == slot), None)

    def report(self) -> None:
        """Last of all, since a warning may raise."""
        findings, self._findings = self._findings, []
        for member, finding in findings:
            member.terms.reporter.add(finding)


def _slot(member: ModelState) -> int:
    assert member.slot is not None
    return member.slot
