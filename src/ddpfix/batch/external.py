"""After a call of someone else's DataParallel: keeps what the replicas wrote, and checks its split."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..patches.patcher import Patcher
from ..replicas.plan import CopyPlan
from ..replicas.writes import Special
from ..reporting import Reporter
from ..utils.trees import map_tensors, tensors_in
from .chunk import ChunkResult
from .closeness import are_close
from .gather import ops
from .gather.guessed import GuessingGatherer
from .gather.learned import GatherRules, RuleGatherer
from .gather.ops import CannotGather
from .gather.writes import GatheredWrites, gather_writes
from .plan import Decision, Decisions
from .rules import FOREIGN_SPLIT, TRIAL_SPLIT
from .scatter import Arguments, Scatter
from .trial.stock_faults import line_of_forward
from .trial.trial import Trial

_MAX_RETRIES = 20


class Aftermath:
    def __init__(self, reporter: Reporter, patcher: Patcher, skip: frozenset[str]) -> None:
        self._reporter, self._patcher, self._can_try = reporter, patcher, TRIAL_SPLIT not in skip
        self._decisions = Decisions()
        self.written: set[str] = set()  # the paths of the tensors that forward writes in place
        self.needs_traces = False

    def settle(
        self, located: tuple[CopyPlan, list[Any]], finished: Sequence[tuple[ChunkResult, Arguments]], dim: int
    ) -> None:
        model = located[1][0]
        outcomes, calls = zip(*finished, strict=True)
        firsts = [next((each for each in tensors_in(call[:2]) if each.dim() > dim), None) for call in calls]
        sizes = [1 if each is None else each.shape[dim] for each in firsts]
        if len(calls) > 1 and firsts[0] is not None and firsts[0] is firsts[-1]:
            self._warn(model, "this kind of argument is not split, so every replica gets the whole batch")
        decision = self._decision(located, calls, sizes, dim, is_retry=False)
        if decision.rules is not None:
            self._check_losses(model, outcomes, sizes, decision.rules)
        if not self._patcher.keeps_state or not any(each.writes for each in outcomes):
            return
        writes = _replayed(outcomes, sizes, decision)
        if writes is None and decision.rules is not None:
            decision = self._decision(located, calls, sizes, dim, is_retry=True)
            writes = _replayed(outcomes, sizes, decision)
        for write, value in self._guessed(model, outcomes, sizes, dim) if writes is None else writes:
            write.apply(value)
            self._patcher.note_write(write.path, model)
            self._decisions.note_write(write)
            self.needs_traces |= type(value) is float or any(each.numel() == 1 for each in tensors_in(value))
            if write.key is Special.VALUES:
                self.written.add(write.path)

    def _decision(
        self,
        located: tuple[CopyPlan, list[Any]],
        calls: Sequence[Arguments],
        sizes: list[int],
        dim: int,
        is_retry: bool,
    ) -> Decision:
        if len(calls) < 2 or not self._can_try:
            return Decision(True)
        shapes = Scatter(calls[0], {}, 1)
        modes = torch.is_grad_enabled(), len(sizes), len(set(sizes)), 1 in sizes
        signature = self._decisions.signature("", shapes, located, modes)
        decision = self._decisions.get(signature)
        is_due = decision is None or (
            not is_retry and self._decisions.is_due_for_a_trial(signature, decision)
        )
        if (
            decision is None
            or is_due
            or (is_retry and self._decisions.count_retry(signature) <= _MAX_RETRIES)
        ):
            whole = _put_together(calls, sizes, dim)
            named = {
                name: dim for name, value in whole.named() if dim and _has_length(value, dim, sum(sizes))
            }
            split = Scatter(whole, named, len(sizes))
            home = next(tensors_in(whole[:2]), torch.empty(0)).device
            if len(split.sizes) < 2 or home.type != "cuda":
                return Decision(True)
            decision = Trial(self._patcher, located, "__call__", [home] * len(sizes), {}, split).decide()
            self._decisions.remember(signature, decision)
        if decision.path and decision.reason == ops.CHANGES:
            self._warn(located[1][0], f"{decision.path.partition('<')[0]} is not what one device gives")
        return decision

    def _check_losses(
        self, model: nn.Module, outcomes: Sequence[ChunkResult], sizes: list[int], rules: GatherRules
    ) -> None:
        """Scripts take the plain mean, or the sum, of the replicas' losses."""
        has_means = any({ops.counted_mean, ops.mean} & set(each) for each in rules.leaves.values())
        for losses in zip(*(tensors_in(each.result) for each in outcomes), strict=False):
            if any(each.dim() for each in losses) or not losses[0].requires_grad:
                continue
            is_wrong = has_means and len(set(sizes)) > 1
            if outcomes[0].trace is not None:
                with torch.no_grad(), contextlib.suppress(CannotGather):
                    gatherer = GuessingGatherer(outcomes, sizes, {})
                    right, added = gatherer.join(losses, "loss"), ops.total(gatherer.parts(losses, None))
                    is_wrong = not any(
                        are_close(each, right, rules.tolerance) for each in (added, added / len(sizes))
                    )
            if is_wrong:
                self._warn(
                    model,
                    "the replicas' losses are means over different counts, so their mean is not the batch's",
                )

    def _guessed(
        self, model: nn.Module, outcomes: Sequence[ChunkResult], sizes: list[int], dim: int
    ) -> GatheredWrites:
        try:
            return gather_writes(GuessingGatherer(outcomes, sizes, {}, dim=dim))
        except CannotGather as error:
            self._warn(model, f"{error.path} cannot be joined, so the first replica's writes are kept")
            return [(write, write.value) for write in outcomes[0].writes.values()]

    def _warn(self, model: nn.Module, reason: str) -> None:
        problem, line = f"Under the script's own nn.DataParallel, {reason}.", line_of_forward(model)
        self._reporter.add(FOREIGN_SPLIT.finding("", line, problem=problem, action="that is left as it is."))


def _replayed(outcomes: Sequence[ChunkResult], sizes: list[int], decision: Decision) -> GatheredWrites | None:
    try:
        return gather_writes(RuleGatherer(outcomes, sizes, {}, decision.rules)) if decision.rules else None
    except CannotGather:
        return None


def _has_length(value: Any, dim: int, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > dim and value.shape[dim] == length


def _put_together(calls: Sequence[Arguments], sizes: list[int], dim: int) -> Arguments:
    """The call as it was before DataParallel cut it."""
    whole: dict[int, torch.Tensor] = {}
    for chunks in zip(*(tensors_in(call[:2]) for call in calls), strict=False):
        if all(_has_length(chunk, dim, size) for chunk, size in zip(chunks, sizes, strict=True)):
            parts = [chunk.detach().to(chunks[0].device) for chunk in chunks]
            # Trainer repeats its count of labels, once for each GPU.
            is_repeated = bool(whole) and all(
                part.numel() == 1 and torch.equal(part, parts[0]) for part in parts
            )
            if not is_repeated and len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1:
                whole[id(chunks[0])] = torch.cat(parts, dim).requires_grad_(chunks[0].requires_grad)
    args, kwargs = map_tensors(lambda chunk: whole.get(id(chunk), chunk), calls[0][:2])
    return Arguments(args, kwargs, calls[0].names)
