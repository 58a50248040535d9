"""All models of one process group, and the one order in which their collectives are launched.

[Note: Order of collectives]
Collectives on a process group pair up by their order alone. Two ranks that launch them in different orders
hang, or average unrelated tensors. But ranks may take different branches, so their gradients become ready in
different orders, and one rank's backward pass may not reach a model at all. Four rules keep one order.

1. All ranks derive the same sequence of early buckets from what they have exchanged before: the models in
   `_expected`, and for each model its buckets except the last. While backward runs, a rank launches only a
   prefix of that sequence. It stops at the first bucket that is not ready, even if a later one is.
2. When backward ends, the ranks all-gather a `RankMessage`. It travels on the host channel, which is a gloo
   group of its own, so it does not matter that the ranks have launched prefixes of different lengths.
3. Each rank then launches the early buckets of every model that is in flight on any rank. After that, all
   ranks have launched the same all-reduces, and only then may any other collective follow.
4. Every later collective depends only on the gathered messages, which all ranks share: the broadcast of new
   weights, one all-reduce for the small last buckets of several models, then for each model the rest of its
   buckets, its late and sparse gradients, and its buffers.

Where rule 1 cannot hold, nothing is launched while backward runs: with no host channel, with a model whose
backward has collectives of its own, and with models in several groups. Groups are finished one at a time, in
the order of their names.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..comm import launcher
from ..comm.channel import END_OF_BACKWARD, START_OF_TRAINING, Channel
from ..reporting import Finding, debug
from ..torch_private.reducer import collectives_so_far
from ..utils.devices import is_capturing
from . import handshake
from .buckets import Buckets, average_last_together
from .join import ModelJoinHook
from .model_state import ModelState
from .phase import Phase
from .rules import ADVICE, NO_HOST_GROUP
from .status import Status, gradients_on_any_rank

_REMEMBERED_PASSES = 3  # enough for two passes of a discriminator and one of its generator
_MAX_HISTORIES = 256

ModelIds = tuple[int, ...]


class RankMessage(NamedTuple):
    """What one rank tells the others, before a handshake and at the end of each backward pass."""

    where: str  # START_OF_TRAINING or END_OF_BACKWARD
    present: ModelIds  # the models that this rank still has
    in_flight: list[int]  # those of which it has launched a bucket in this step
    stale: list[int]  # those whose buckets it cannot use again
    changed: list[int]  # those whose parameters need a new handshake
    has_new_model: bool  # one that it needs now has no id yet
    has_joined: bool  # it has run out of batches, under `Join`
    statuses: dict[int, Status]  # of the models to exchange, in the order in which backward reached them


class GroupState:
    """Decides when each collective of a group's models is launched. See [Note: Order of collectives].

    It lasts as long as its process group, so that every rank gives out the same ids.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.models: list[ModelState] = []  # in the order of registration
        self._by_id: dict[int, ModelState] = {}  # those that have had a handshake
        self._unused_ids = count()
        self._channel: Channel | None = None
        self._is_channel_checked = False
        self._can_overlap = True
        self._history: tuple[ModelIds, ...] = ()  # the models of the last few exchanges
        self._next_after: dict[tuple[ModelIds, ...], ModelIds] = {}  # what last followed each history
        self._expected: ModelIds = ()  # the models whose early buckets may be launched, in order
        self._has_several_models = False  # on any rank
        self._join_hooks: dict[ModelState, ModelJoinHook] = {}
        self._findings: list[tuple[ModelState, Finding]] = []
        self._captured: set[Buckets] = set()  # each replay of a CUDA graph writes to their memory

    def add(self, model: ModelState) -> None:
        self.models.append(model)

    def remove(self, model: ModelState) -> None:
        # New containers, since a model may close while a caller iterates over them.
        self.models = [each for each in self.models if each is not model]
        self._by_id = {model_id: each for model_id, each in self._by_id.items() if each is not model}
        self.remove_join_hook(model)

    def close(self) -> None:
        """The script has destroyed the group. Its port and threads are freed once nothing refers to it."""
        for model in self.models:
            model.close()
        if self._channel is not None:
            self._channel.close()
        del self.group

    def expected_models(self) -> list[ModelState]:
        """Those that the next backward pass is likely to reach. Before any pass, the first one."""
        return list(self._models_with(self._expected).values()) or self.models[:1]

    def add_join_hook(self, model: ModelState, hook: ModelJoinHook) -> None:
        self._join_hooks[model] = hook

    def remove_join_hook(self, model: ModelState) -> None:
        self._join_hooks.pop(model, None)

    def active_join_hooks(self) -> list[ModelJoinHook]:
        return [hook for hook in self._join_hooks.values() if hook.is_active] if self._join_hooks else []

    def channel(self, model: ModelState) -> Channel:
        """The first call is a collective. `model` gives the device, and gets the finding if gloo fails."""
        channel = self.channel_on(model.params.device)
        if not self._is_channel_checked and not channel.is_on_host:
            self._findings.append((model, NO_HOST_GROUP.finding(action="the model's own group is used.")))
        self._is_channel_checked = True
        return channel

    def channel_on(self, device: torch.device, where: str = START_OF_TRAINING) -> Channel:
        """The same channel, for a caller that has no model."""
        if self._channel is None:
            self._channel = Channel(self.group, device, where)
        return self._channel

    def collectives_so_far(self) -> int:
        """Host messages included. It is equal on ranks that are at the same point of a script."""
        return collectives_so_far(self.group) + (self._channel.messages_so_far() if self._channel else 0)

    def disable_overlap(self) -> None:
        """For collectives in backward that may belong to no model here. All ranks have to call it alike."""
        self._can_overlap = False

    def run_handshake(self, model: ModelState) -> None:
        """Outside backward: agree on a new model or on its new parameters, and broadcast them."""
        channel = self.channel(model)
        messages = self._all_gather(channel, START_OF_TRAINING, [model], has_joined=False)
        # If only this rank has new parameters, the others are further on in the step. They send their
        # messages again, and the handshake takes place at the end of backward.
        if {message.where for message in messages} == {START_OF_TRAINING}:
            with torch.no_grad():
                self._reconcile(channel, messages, needed=[model])
        self.report_findings()

    def launch_ready_buckets(self, device: torch.device) -> None:
        """While backward runs, in the thread of `device`: launch as long a prefix as is ready (rule 1)."""
        if not self._can_overlap:
            return
        for model in self.models:
            if not model.reduction.can_overlap:
                return
        self._launch_prefix(only_ready_on=device)

    def exchange(self, reached: list[ModelState], *, has_joined: bool = False) -> None:
        """When backward ends: average the gradients of every model that any rank reached."""
        if is_capturing():
            self._check_can_capture(reached)
            launcher.keep_group_at_exit()  # destroying it would wait until the script frees its graph
        channel = self.channel(reached[0])
        # What is launched now overlaps with the wait for the host messages.
        self._launch_prefix(has_joined=has_joined)
        messages, models = self._gather_statuses(channel, [] if has_joined else reached, has_joined)
        active = [rank for rank, message in enumerate(messages) if not message.has_joined]
        by_model = {model: [each.statuses[key] for each in messages] for key, model in models.items()}
        if len(by_model) > 1:
            kinds = {model.reduction: gradients_on_any_rank(each) for model, each in by_model.items()}
            layouts = (reduction.buckets_with_all(each) for reduction, each in kinds.items())
            average_last_together(filter(None, layouts), self.group)
        for model, statuses in by_model.items():
            for finding in model.exchange(statuses, channel, active):
                self._findings.append((model, finding))
            self._captured.update(model.reduction.take_captured())
        self._predict_next_pass(tuple(models), messages)
        for hook in self.active_join_hooks():
            hook.post_exchange(active)
        for model in models.values():
            model.optimizers_in_backward.step()

    def report_findings(self) -> None:
        """Call it after the last collective, since a warning may raise and the other ranks would wait."""
        findings, self._findings = self._findings, []
        for model, finding in findings:
            model.config.reporter.add(finding, is_advice=finding.name in ADVICE)

    def _check_can_capture(self, models: list[ModelState]) -> None:
        """See [Note: CUDA graphs]."""
        if any(model.step == 1 or model.handshake.is_pending for model in models):
            raise RuntimeError(
                "ddpfix: a CUDA graph is capturing the first backward pass of a model or of its new "
                "parameters, in which the ranks compare their weights. Run one step before the capture."
            )
        if not self.channel(models[0]).is_on_host:
            raise RuntimeError(
                f"ddpfix: a CUDA graph cannot capture this step. {NO_HOST_GROUP.what} {NO_HOST_GROUP.remedy}"
            )

    def _launch_prefix(self, *, only_ready_on: torch.device | None = None, has_joined: bool = False) -> None:
        """Launch early buckets in the shared order, up to the first that has to wait (rule 1)."""
        if self._channel is None or not self._channel.is_on_host:
            return
        for model in self.models:
            if model.reduction.is_stale:
                return
        # A rank that has joined runs no backward pass, but with one model it knows what the others exchange.
        knows_models = has_joined and not self._has_several_models
        for model_id in self._expected:
            if model_id not in self._by_id:
                return
            model = self._by_id[model_id]
            reduction = model.reduction
            if reduction.has_early_left:
                if model.phase is not Phase.BACKWARD and not knows_models:
                    return
                if only_ready_on is None:
                    reduction.launch_early_buckets()
                elif only_ready_on == model.params.device:
                    reduction.launch_ready_buckets()
                if reduction.has_early_left:
                    return

    def _gather_statuses(
        self, channel: Channel, models: list[ModelState], has_joined: bool
    ) -> tuple[list[RankMessage], dict[int, ModelState]]:
        """All-gather until every rank has sent the status of the same models (rule 2). Usually once."""
        while True:
            messages = self._all_gather(channel, END_OF_BACKWARD, models, has_joined)
            if {message.where for message in messages} != {END_OF_BACKWARD}:
                continue  # another rank is in `run_handshake`, and has its forward and backward still to run
            model_ids = {model_id: None for message in messages for model_id in message.statuses}
            self._check_present(model_ids, messages)
            wanted = self._models_with(model_ids)
            had_handshake = self._reconcile(channel, messages, needed=models)
            if not had_handshake and {len(message.statuses) for message in messages} == {len(model_ids)}:
                return messages, wanted
            for model in wanted.values():
                if model not in models:  # only another rank's backward pass reached it
                    model.refresh()
                    models = [*models, model]

    def _all_gather(
        self, channel: Channel, where: str, needed: Sequence[ModelState], has_joined: bool
    ) -> list[RankMessage]:
        in_flight, stale, changed, statuses, has_new_model = [], [], [], {}, False
        for model_id, model in self._by_id.items():
            if model.reduction.is_in_flight:
                in_flight.append(model_id)
            if model.reduction.is_stale:
                stale.append(model_id)
        for model in needed:
            if model.phase is Phase.CLOSED:
                continue
            if model.handshake.model_id is None:
                has_new_model = True
                continue
            if model.handshake.is_pending:
                changed.append(model.handshake.model_id)
            if where == END_OF_BACKWARD:
                statuses[model.handshake.model_id] = model.status()
        own = RankMessage(
            where, tuple(self._by_id), in_flight, stale, changed, has_new_model, has_joined, statuses
        )
        what = _describe(needed, has_joined) if debug.is_on else ""
        return channel.all_gather(
            own,
            what,
            where,
            point=RankMessage.__name__,
            gives_way=where == START_OF_TRAINING,
            is_usually_equal=True,
        )

    def _reconcile(self, channel: Channel, messages: list[RankMessage], needed: Sequence[ModelState]) -> bool:
        """Bring all ranks to the same collectives and the same models. True if that took a handshake."""
        in_flight: set[int] = set()
        stale: set[int] = set()
        changed: set[int] = set()
        has_new_model = False
        for message in messages:
            in_flight.update(message.in_flight)
            stale.update(message.stale, message.changed)
            changed.update(message.changed)
            has_new_model |= message.has_new_model
        matched: handshake.MatchedModels = []
        if changed or has_new_model:
            matched = self._match_models(channel, messages, sorted(changed), has_new_model, needed)
        if in_flight or stale:
            self._launch_missing_buckets(in_flight, stale)
        for model, specs in matched:
            self._findings += [(model, each) for each in handshake.sync_module_states(model, specs, channel)]
            model_id = model.handshake.complete(self._unused_ids)
            if model.phase is not Phase.CLOSED:
                self._by_id[model_id] = model
        return bool(matched)

    def _match_models(
        self,
        channel: Channel,
        messages: list[RankMessage],
        changed_ids: list[int],
        has_new_model: bool,
        needed: Sequence[ModelState],
    ) -> handshake.MatchedModels:
        """The part of a handshake that uses only the host channel, so it may come before rule 3."""
        self._check_present(changed_ids, messages)
        changed = list(self._models_with(changed_ids).values())
        new = [model for model in self.models if model.handshake.model_id is None and has_new_model]
        for model in changed + new:
            model.refresh()
        new = [model for model in new if model.phase is not Phase.CLOSED]
        return handshake.match_models(changed, new, needed, channel, messages[0].where)

    def _launch_missing_buckets(self, in_flight: set[int], stale: set[int]) -> None:
        """Launch the early buckets of each model that some rank has begun to launch (rule 3).

        Buckets that are stale on any rank are launched as zeros, only to pair up, and are then dropped.
        """
        for model_id, model in self._models_with([*self._expected, *sorted(stale)]).items():
            reduction = model.reduction
            if model_id in in_flight:
                reduction.launch_early_buckets(as_zeros=model_id in stale)
            if model_id in stale:
                loses_gradients = reduction.holds_only_copy
                reduction.drop_buckets()
                if loses_gradients:
                    raise RuntimeError(
                        "ddpfix: another rank's backward pass failed, or its parameters changed, while this "
                        "rank's gradients were on their way. With gradient_as_bucket_view=True there is no "
                        "copy to send again: leave that keyword out."
                    )

    def _check_present(self, model_ids: Iterable[int], messages: list[RankMessage]) -> None:
        required = set(model_ids)
        for rank, message in enumerate(messages):
            if not required.issubset(message.present):
                raise RuntimeError(
                    f"ddpfix: rank {dist.get_global_rank(self.group, rank)} has deleted or restored a "
                    "model that another rank still trains. Do that on all ranks, or on none."
                )

    def _predict_next_pass(self, model_ids: ModelIds, messages: list[RankMessage]) -> None:
        """Set the sequence of rule 1, from shared facts only. A wrong prediction only delays buckets."""
        if len(self._next_after) >= _MAX_HISTORIES:
            self._next_after.clear()
        self._next_after[self._history] = model_ids
        self._history = (*self._history, model_ids)[-_REMEMBERED_PASSES:]
        self._expected = self._next_after.get(self._history, model_ids)
        self._has_several_models = any(len(message.present) > 1 for message in messages)
        if self._has_several_models:
            # A comm hook may block until all ranks call it, and one of them may never reach this model.
            self._expected = tuple(
                model_id
                for model_id, model in self._models_with(self._expected).items()
                if model.config.settings.comm_hook is None
            )

    def _models_with(self, model_ids: Iterable[int]) -> dict[int, ModelState]:
        """In the order given, without those that this rank has closed."""
        return {model_id: self._by_id[model_id] for model_id in model_ids if model_id in self._by_id}


def _describe(models: Sequence[ModelState], has_joined: bool) -> str:
    if has_joined:
        return "this rank has joined"
    return f"the status of {'; '.join(model.label() for model in models)}"
