"""Repairs the replicas that someone else's DataParallel makes. Its splitting and joining stay its own."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...patching import Patcher
from ...replicas.plan import Plan
from ...replicas.writes import Special
from ...reporting import Journal
from ...reporting.locations import stack
from ...trees import map_tensors, tensors_in
from ..moving import device_of
from . import joins
from .boundary import line_of_forward
from .closeness import are_close
from .decisions import Decisions
from .guessing import Guesser
from .joins import Unjoinable
from .learning import Replayer
from .rules import FOREIGN_SPLIT, TRIAL_SPLIT
from .running import CallersModes, Outcome, keep_unused_gradients_none, making_replicas, run_replica
from .splitting import Call, Split, positional_names
from .state import Joined, join_writes
from .trial import Decision, Trial

SEAT = "_ddpfix_seat"
_WATCHED_CALLS = 3


class _Gang:
    """The replicas of one call. The last one to finish writes their state to the model."""

    def __init__(self, located: tuple[Plan, list[Any]], is_watched: bool) -> None:
        self.located, self.is_watched = located, is_watched
        self.modes = CallersModes()
        wrapper = next(
            (each for frame in stack() if isinstance(each := _self_of(frame), nn.DataParallel)), None
        )
        self.dim = wrapper.dim if wrapper else 0
        self.is_called_once = wrapper is not None and wrapper.module is located[1][0]
        self.size = 0
        self.has_started = False
        self.finished: dict[int, tuple[Outcome, Call]] = {}
        self.lock = threading.Lock()


def _self_of(frame: Any) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_name == "replicate" else None


class ForeignReplicas:
    def __init__(self, journal: Journal, patcher: Patcher, skip: frozenset[str]) -> None:
        self._journal, self._patcher, self._can_try = journal, patcher, TRIAL_SPLIT not in skip
        self._forming: Callable[[], _Gang | None] = lambda: None
        self._decisions = Decisions()
        self._calls = 0
        self._written: set[str] = set()
        self._writes_scalars = False

    def seat(self, model: nn.Module, replica: nn.Module) -> None:
        """In the caller's thread, as torch makes each replica."""
        gang = self._forming()
        if gang is None or gang.has_started:
            self._calls += 1
            gang = _Gang(self._patcher.locate(model), is_watched=self._calls <= _WATCHED_CALLS)
            self._forming = weakref.ref(gang)
        vars(replica)[SEAT] = gang, gang.size
        gang.size += 1
        self._journal.engine, self._journal.devices = "DataParallel", f"{gang.size} GPUs"

    def call(self, root: nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """In the replica's thread."""
        gang, index = vars(root).pop(SEAT)
        gang.has_started = True
        patcher, model = self._patcher, gang.located[1][0]
        device = torch.device("cuda", torch.cuda.current_device())
        with making_replicas():
            if index == 0:
                keep_unused_gradients_none(root, gang.size)
            written = Decision(True).written if self._calls == 1 else self._written
            replica = patcher.replica(
                root, device, gang.located, slot=index, written=written, is_watched=gang.is_watched
            )
            patcher.repair(replica)
        if not gang.is_called_once:  # its parent may call it again
            replica.undo.clear()
        is_guarded = gang.is_watched or patcher.needs_guard(model, "forward", is_replicated=True)
        guard = patcher.guard(root, device, replica, owns_one_gpu=True) if is_guarded else None
        job = functools.partial(run_replica, replica, run, guard, gang.is_watched or self._writes_scalars)
        outcome = gang.modes.run(job)
        with gang.lock:
            gang.finished[index] = outcome, Call(args, kwargs, positional_names(model.forward))
            is_last = len(gang.finished) == gang.size
        if is_last:
            outcomes, calls = zip(*(gang.finished.pop(each) for each in range(gang.size)), strict=True)
            if all(each.error is None for each in outcomes):
                gang.modes.run(functools.partial(self._finish, gang, outcomes, calls))
        if outcome.error is not None:
            raise outcome.error
        return map_tensors(outcome.kept_whole, outcome.result) if outcome.lease else outcome.result

    def _finish(self, gang: _Gang, outcomes: Any, calls: Any) -> Any:
        model = gang.located[1][0]
        tensors = [
            next((each for each in tensors_in(call[:2]) if each.dim() > gang.dim), None) for call in calls
        ]
        sizes = [1 if each is None else each.shape[gang.dim] for each in tensors]
        if gang.size > 1 and tensors[-1] is not None and tensors[-1] is tensors[0]:
            self._warn(model, "it cannot split this kind of argument, so every replica gets the whole batch")
        if gang.size == 1:
            decision = Decision(True)
        else:
            decision = self._decision(gang, calls[0])
            self._check_losses(model, outcomes, sizes, decision)
        if not self._patcher.keeps_state or not any(each.writes for each in outcomes):
            return
        for write, value in self._joined_writes(gang, outcomes, sizes, decision):
            write.apply(value)
            self._patcher.note_write(write.path, model)
            self._decisions.written_names.add(write.key if isinstance(write.key, str) else "")
            self._writes_scalars |= (
                any(each.numel() == 1 for each in tensors_in(value)) or type(value) is float
            )
            if write.key is Special.VALUES:
                self._written.add(write.path)

    def _decision(self, gang: _Gang, call: Call) -> Decision:
        """What halving the first replica's chunk shows holds for the whole batch too."""
        model, home = gang.located[1][0], device_of(gang.located[1][0])
        named = {
            name: gang.dim
            for name, value in call.named()
            if gang.dim and getattr(value, "ndim", 0) > gang.dim
        }
        try:
            split = Split(call, named, 2)
        except ValueError:
            return Decision(True)
        if len(split.sizes) < 2 or home is None or not self._can_try:
            return Decision(True)
        situation = self._decisions.situation("", split, gang.located, torch.is_grad_enabled())
        if (decision := self._decisions.get(situation)) is None:
            decision = Trial(self._patcher, gang.located, "__call__", [home, home], {}).decide(split)
            self._decisions.remember(situation, decision)
        if decision.path and "changes" in decision.reason:
            self._warn(model, f"{decision.path.partition('<')[0]} is not what one device gives")
        return decision

    def _check_losses(self, model: nn.Module, outcomes: Any, sizes: list[int], decision: Decision) -> None:
        """Scripts take the plain mean, or the sum, of the replicas' losses."""
        if decision.lessons is None or not decision.is_traced:
            return
        results = [list(tensors_in(each.result)) for each in outcomes]
        for losses in zip(*results, strict=False):
            if losses[0].dim() or not losses[0].requires_grad:
                continue
            is_uneven = len(set(sizes)) > 1 and any(
                joins.counted_mean in each for each in decision.lessons.leaves.values()
            )
            if outcomes[0].trace is not None:
                with torch.no_grad():
                    joiner = Guesser(outcomes, sizes, {})
                    right, added = joiner.join(losses, "loss"), joins.total(joiner.parts(losses, None))
                is_uneven = not any(
                    are_close(each, right, decision.lessons.tolerance) for each in (added, added / len(sizes))
                )
            if is_uneven:
                self._warn(
                    model,
                    "the replicas' losses are means over different counts, so their mean is not the batch's",
                )

    def _joined_writes(self, gang: _Gang, outcomes: Any, sizes: list[int], decision: Decision) -> Joined:
        try:
            if decision.lessons is not None:
                return join_writes(Replayer(outcomes, sizes, {}, decision.lessons))
        except Unjoinable:
            pass
        try:
            return join_writes(Guesser(outcomes, sizes, {}, dim=gang.dim))
        except Unjoinable as error:
            self._warn(
                gang.located[1][0], f"{error.path} cannot be joined, so the first replica's value is kept"
            )
            return [(write, write.value) for write in outcomes[0].writes.values()]

    def _warn(self, model: nn.Module, reason: str) -> None:
        problem = f"Under the script's own nn.DataParallel, {reason}."
        line = line_of_forward(model)
        self._journal.add(FOREIGN_SPLIT.finding("", line, problem=problem, action="that is left as it is."))
