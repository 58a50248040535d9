"""After a call of someone else's DataParallel: keeps what the replicas wrote, and checks the split."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..options import Options
from ..patches.patcher import Patcher
from ..replicas.plan import LocatedModel
from ..reporting import Reporter
from ..utils.trees import map_tensors, tensors_in
from .chunk import ChunkResult
from .closeness import are_close
from .code_path import PathRecorder
from .gather import ops
from .gather.guessed import GuessingGatherer
from .gather.learned import GatherRules, RuleGatherer
from .gather.ops import CannotGather
from .gather.writes import GatheredWrites, gather_writes, written_tensors
from .plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from .planner import Planner, SplitFailed
from .rules import FOREIGN_SPLIT, TRIAL_SPLIT
from .scatter import Arguments, Reading, Scatter
from .signature import CallSignature, signature_of
from .trial.stock_faults import line_of_forward
from .trial.trial import run_trial


class FinishedChunk(NamedTuple):
    """What one of the wrapper's replicas did, and the arguments that it was given."""

    chunk: ChunkResult
    arguments: Arguments


class ExternalSplits:
    """What ddpfix has learned about one model's calls under a wrapper that it does not control."""

    def __init__(self, reporter: Reporter, patcher: Patcher, options: Options) -> None:
        self.reporter, self.patcher, self.planner = reporter, patcher, Planner(patcher)
        self.may_try = TRIAL_SPLIT not in options.skip
        self.syncs_batch_norm = options.sync_batch_norm
        self.written_tensors: set[str] = set()  # the paths of the tensors that forward writes in place
        self.needs_trace = False  # forward writes a scalar, which has to be gathered at its reductions

    def after_forward(self, located: LocatedModel, finished: Sequence[FinishedChunk], dim: int) -> None:
        call = _FinishedCall(self, located, finished, dim)
        writes: GatheredWrites = self.planner.run(call) if call.can_be_tried() else call.guess_writes()
        self.planner.apply(writes, located.model)
        self.written_tensors |= written_tensors(writes)
        for _, value in writes:
            self.needs_trace |= type(value) is float or any(each.numel() == 1 for each in tensors_in(value))


class _FinishedCall:
    """One call, for the planner. The replicas have run already, so each `run_` only gathers their writes."""

    reading = Reading()
    written_tensors: Container[str] = ()

    def __init__(
        self, splits: ExternalSplits, located: LocatedModel, finished: Sequence[FinishedChunk], dim: int
    ) -> None:
        self._splits, self._located, self._dim = splits, located, dim
        self._chunks, self._arguments = (
            [each.chunk for each in finished],
            [each.arguments for each in finished],
        )
        firsts = [
            next((each for each in call.tensors() if each.dim() > dim), None) for call in self._arguments
        ]
        self._sizes = [1 if each is None else each.shape[dim] for each in firsts]
        self._has_writes = splits.patcher.keeps_writes and any(chunk.writes for chunk in self._chunks)
        if len(firsts) > 1 and firsts[0] is not None and firsts[0] is firsts[-1]:
            self._warn("this kind of argument is not split, so every replica gets the whole batch")

    def can_be_tried(self) -> bool:
        return len(self._chunks) > 1 and self._splits.may_try

    def signature(self) -> CallSignature:
        sizes, counters = self._sizes, self._splits.planner.written_names
        modes = torch.is_grad_enabled(), len(sizes), len(set(sizes)), 1 in sizes
        return signature_of(Scatter(self._arguments[0], {}, 1), self._located, modes, counters)

    def use_reading(self, reading: Reading) -> bool:
        return True

    def trial(self) -> SplitPlan:
        dim, sizes = self._dim, self._sizes
        try:
            whole = _unscattered(self._arguments, sizes, dim)
        except torch.cuda.OutOfMemoryError:
            return Unverified(Basis.UNTRIED)
        named = {name: dim for name, value in whole.named() if dim and _has_length(value, dim, sum(sizes))}
        scatter = Scatter(whole, named, len(sizes))
        home = next(whole.tensors(), torch.empty(0)).device
        if len(scatter.sizes) < 2 or home.type != "cuda":
            return Unverified(Basis.UNTRIED)
        devices = [home] * len(sizes)
        plan = run_trial(
            self._splits.patcher,
            self._located,
            "__call__",
            devices,
            scatter,
            {},
            tries_other_readings=False,
            syncs_batch_norm=self._splits.syncs_batch_norm,
        )
        # It is too late to record this call's code path, or to run it whole.
        if isinstance(plan, Verified):
            return replace(plan, branches_on_values=False)
        return replace(plan, is_provisional=False)

    def adopt(self, plan: SplitPlan) -> SplitPlan:
        return plan

    def run_split(
        self, plan: Verified | Unverified, recorder: PathRecorder | None, *, is_last_try: bool
    ) -> GatheredWrites:
        if recorder is not None:  # the replicas have run unrecorded, so all calls get the empty path
            recorder.finish()
        if isinstance(plan, Unverified):
            return self.guess_writes()
        self._check_losses(plan.rules)
        for path, (op, *_) in plan.rules.leaves.items():
            if path.startswith("output") and isinstance(op, ops.UnsqueezeAndConcatenate):
                self._warn(f"squeeze() takes the batch dimension of {path} in a replica that has one sample")
        try:
            if not self._has_writes:
                return []
            return gather_writes(RuleGatherer(self._chunks, self._sizes, {}, plan.rules))
        except CannotGather as failure:
            if is_last_try:
                return self.guess_writes()
            raise SplitFailed(RunWhole(failure.reason, failure.path)) from None

    def run_whole(self, plan: RunWhole, recorder: PathRecorder | None) -> GatheredWrites:
        if plan.path and plan.reason == ops.CHANGES:
            self._warn(f"{plan.path.partition('<')[0]} is not what one device gives")
        return self.guess_writes()

    def guess_writes(self) -> GatheredWrites:
        if not self._has_writes:
            return []
        try:
            return gather_writes(GuessingGatherer(self._chunks, self._sizes, {}, dim=self._dim))
        except CannotGather as error:
            self._warn(f"{error.path} cannot be joined, so the first replica's writes are kept")
            return [(write, write.value) for write in self._chunks[0].writes.values()]

    def _check_losses(self, rules: GatherRules) -> None:
        """Scripts take the plain mean, or the sum, of the replicas' losses. One of them has to be right."""
        chunks, sizes = self._chunks, self._sizes
        has_means = any({ops.counted_mean, ops.mean} & set(each) for each in rules.leaves.values())
        for losses in zip(*(tensors_in(chunk.result) for chunk in chunks), strict=False):
            if any(each.dim() for each in losses) or not losses[0].requires_grad:
                continue
            is_wrong = has_means and len(set(sizes)) > 1
            if chunks[0].trace is not None:
                with torch.no_grad(), contextlib.suppress(CannotGather):
                    gatherer = GuessingGatherer(chunks, sizes, {})
                    right, added = (
                        gatherer.gather(losses, "loss"),
                        ops.attempt(ops.total, gatherer.leaf_values(losses, None)),
                    )
                    is_wrong = not any(
                        are_close(each, right, rules.tolerance) for each in (added, added / len(sizes))
                    )
            if is_wrong:
                self._warn(
                    "the replicas' losses are means over different counts, so their mean is not the batch's"
                )

    def _warn(self, reason: str) -> None:
        problem, line = (
            f"Under the script's own nn.DataParallel, {reason}.",
            line_of_forward(self._located.model),
        )
        self._splits.reporter.add(
            FOREIGN_SPLIT.finding("", line, problem=problem, action="that is left as it is.")
        )


def _has_length(value: Any, dim: int, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > dim and value.shape[dim] == length


def _unscattered(calls: Sequence[Arguments], sizes: list[int], dim: int) -> Arguments:
    """The arguments as they were before the wrapper scattered them."""
    whole: dict[int, torch.Tensor] = {}
    for chunks in zip(*(call.tensors() for call in calls), strict=False):
        if all(_has_length(chunk, dim, size) for chunk, size in zip(chunks, sizes, strict=True)):
            parts = [chunk.detach().to(chunks[0].device) for chunk in chunks]
            # Trainer repeats its count of labels, once for each GPU.
            is_repeated = bool(whole) and all(
                part.numel() == 1 and torch.equal(part, parts[0]) for part in parts
            )
            if not is_repeated and len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1:
                whole[id(chunks[0])] = torch.cat(parts, dim).requires_grad_(chunks[0].requires_grad)
    args, kwargs = map_tensors(lambda chunk: whole.get(id(chunk), chunk), (calls[0].args, calls[0].kwargs))
    return Arguments(args, kwargs, calls[0].names)
