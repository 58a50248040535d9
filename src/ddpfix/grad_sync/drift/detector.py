"""Compares one model between the ranks, within a few steps of any point in a run.

Every few steps each rank takes one `Digest` of all that has to be equal. It travels in the step's status as
soon as the host can read it, so nothing waits for the GPU. Only when the digests differ do the ranks compare
single tensors. If the cause is still unknown then, they watch one more step.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...comm.channel import END_OF_BACKWARD, Channel
from ...comm.collectives import checksums, is_plain
from ...comm.digest import Digest, grouped
from ...reporting import Finding
from ...reporting.wording import listed, ranks_phrase
from ...torch_private.reducer import has_compiled
from ...utils.trees import tensors_in
from ..monitors import Step
from ..param_table import ParamTable, common_module
from ..schedule import FIRST_STEPS, is_check_step
from . import causes
from .causes import DriftCause, History, OptimizerStep, RankHistory
from .held_tensors import DependencyTrace, HeldTensors
from .initialisation import rescaled_by_forward
from .optimizers import Optimizers
from .rules import LEARNED_BUFFER, STATE_DRIFT, UNEXCHANGED_PARAMETER, WEIGHTS_DRIFT

_PERIOD = 6  # a GPU delivers a digest one step late, and finding the cause may take another step
_WATCHED_STEPS = 3  # most causes are there from the start
_LEFT = "each rank keeps its own."


class _Comparison(NamedTuple):
    """What each rank sends once the digests have differed."""

    checksums: dict[str, tuple[int, tuple[int, ...]]]  # and shapes, by name
    history: RankHistory
    used: set[str]  # the suspected tensors that this step's gradients depend on


class DriftDetector:
    """Whether a collective follows depends only on what all ranks have sent."""

    def __init__(self, skip: Collection[str], owned: Collection[int]) -> None:
        """`owned`: a live view of the ids of the parameters that prepared models exchange."""
        self._skip = skip
        self._weights: dict[str, torch.Tensor] = {}
        self._grouped_weights: list[list[torch.Tensor]] = []
        self._held: HeldTensors | None = None
        self._optimizers, self._history = Optimizers(owned), History()
        self._left_out: set[str] = set()  # reported, harmless, or not on every rank
        self._may_compare_weights = WEIGHTS_DRIFT.name not in skip
        self.has_reported_weights = False
        self._last_equal = 0  # a step
        self._unsent: deque[tuple[int, Digest]] = deque()
        self._received: dict[int, dict[int, int]] = {}  # by step, then by rank

        # For the one step that is watched after digests have differed.
        self._is_watching = False
        self._suspects: dict[str, tuple[torch.Tensor, int]] = {}  # each as it was, with its checksum
        self._trace: DependencyTrace | None = None
        self._batch_sizes: set[int] = set()

    def track(self, params: ParamTable) -> None:
        pairs = zip(params.names, params.parameters, strict=True)
        self._weights = {name: weight for name, weight in pairs if is_plain(weight)}
        self._grouped_weights = grouped(self._weights.values())
        self._left_out.update(params.ignored)
        self._history.forget_marks()
        self.post_forward()

    # One step, in order

    def pre_forward(self, step: int, inputs: object) -> None:
        self.mark(step, causes.BETWEEN_STEPS)
        self.post_forward()
        # Compiled code would have to be compiled again for the subclass that a trace uses.
        if self._suspects and self._trace is None and not has_compiled():
            self._batch_sizes = {size for each in tensors_in(inputs) for size in _leading_sizes(each)}
            self._trace = DependencyTrace({name: tensor for name, (tensor, _) in self._suspects.items()})

    def post_forward(self) -> None:
        if self._trace is not None:
            self._trace.stop()

    def mark(self, step: int, part: DriftCause) -> None:
        """A part of the step has ended."""
        if self._is_watching or step <= _WATCHED_STEPS:
            self._history.mark(step, part, self._grouped_weights)

    def digest_to_send(self, step: int, root: nn.Module) -> tuple[int, int] | None:
        """When backward ends: the oldest digest that is ready, and its step."""
        self.mark(step, causes.BACKWARD)
        if self._held is None or is_check_step(step):
            self._held = HeldTensors(root)
        if step <= FIRST_STEPS or step % _PERIOD == 0:
            weights = self._grouped_weights if self._compares_weights() else []
            self._unsent.append((step, Digest(weights + grouped(self._other_tensors().values()))))
        if self._unsent and self._unsent[0][1].is_ready():
            taken_at, digest = self._unsent.popleft()
            return taken_at, digest.value()
        return None

    def check(self, step: Step, digests: Sequence[tuple[int, int] | None], channel: Channel) -> list[Finding]:
        """Before the buffers are broadcast. All ranks call it."""
        if not step.has_all_ranks:  # a rank that has joined no longer steps its optimizer
            self._start_over(step.number)
            return []
        differs = self._is_watching
        for rank, sent in enumerate(digests):
            if sent is not None:
                by_rank = self._received.setdefault(sent[0], {})
                by_rank[rank] = sent[1]
                if len(by_rank) == len(digests):
                    del self._received[sent[0]]
                    differs |= len(set(by_rank.values())) > 1
                    self._last_equal = self._last_equal if differs else sent[0]
        return self._compare(step, channel) if differs else []

    def pre_optimizer_step(self, step: int, root: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        known = self._optimizers.stepping(optimizer, root, step)
        if known.trains_model:
            rates = (group.get("lr") for group in optimizer.param_groups)
            on_host = tuple(
                float(rate) for rate in rates if rate is not None and not getattr(rate, "is_cuda", False)
            )
            reads_loss = isinstance(optimizer, torch.optim.LBFGS)
            self._history.optimizer_steps.append(
                OptimizerStep(step, known.name, known.line, on_host, reads_loss)
            )
            self.mark(step, causes.BETWEEN_STEPS)

    def post_optimizer_step(self, step: int, root: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if self._is_watching or step <= _WATCHED_STEPS:
            known, weights = self._optimizers.stepping(optimizer, root, step), list(self._weights.values())
            if known.trains_model:
                gradients = [each.grad for each in weights if each.grad is not None and is_plain(each.grad)]
                self._history.mark(step, known.name, self._grouped_weights, Digest(grouped(gradients)))

    def _compares_weights(self) -> bool:
        return self._may_compare_weights and not self.has_reported_weights

    def _other_tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        if LEARNED_BUFFER.name not in self._skip or STATE_DRIFT.name not in self._skip:
            tensors.update(self._held or ())
        if UNEXCHANGED_PARAMETER.name not in self._skip:
            tensors.update((name, each) for name, each, _ in self._optimizers.outside_parameters())
        for name in self._left_out:
            tensors.pop(name, None)
        return tensors

    # Once the digests have differed

    def _compare(self, step: Step, channel: Channel) -> list[Finding]:
        tensors = (self._weights if self._compares_weights() else {}) | self._other_tensors()
        has_watched = self._is_watching
        sums = dict(zip(tensors, checksums(list(tensors.values())), strict=True))
        own = _Comparison(
            {name: (sums[name], tuple(tensor.shape)) for name, tensor in tensors.items()},
            self._history.record(self._last_equal),
            self._used_suspects(sums),
        )
        gathered = channel.all_gather(own, "the checksum of each tensor", END_OF_BACKWARD)
        by_rank = dict(zip(channel.ranks, gathered, strict=True))
        differing = self._differing(by_rank)
        outside = {name: line for name, _, line in self._optimizers.outside_parameters() if name in differing}
        weights = [name for name in step.params.registration_order if name in differing]
        buffers = [name for name in step.buffers if name in differing]
        local = sorted(differing.keys() - {*outside, *weights, *buffers})
        used = [name for name in local if any(name in each.used for each in gathered)]
        cause = causes.find_cause({rank: each.history for rank, each in by_rank.items()}) if weights else None

        findings, last_equal = [], self._last_equal
        if weights and (cause or has_watched):
            self.has_reported_weights = True
            findings.append(
                self._weights_finding(step, weights, differing[weights[0]], channel.ranks[0], cause)
            )
        if buffers:
            self._left_out.update(step.buffers)
            findings.append(_buffers_finding(buffers))
        if outside:
            problem = f"The ranks differ in {listed(outside)}. {UNEXCHANGED_PARAMETER.why}"
            line = next(iter(outside.values()))
            findings.append(UNEXCHANGED_PARAMETER.finding("", line, problem=problem, action=_LEFT))
        if used and not weights:  # what is computed from different weights differs too
            problem = f"{listed(used)} differs by rank, and the gradients depend on it. {STATE_DRIFT.why}"
            findings.append(
                STATE_DRIFT.finding(common_module(used), problem=problem, action=_LEFT, parameters=used)
            )
        self._left_out.update(outside, local if has_watched else ())

        self._start_over(step.number)
        if not has_watched and (local or (weights and not cause)):
            self._is_watching, self._last_equal = True, last_equal
            self._suspects = {name: (tensors[name], sums[name]) for name in local}
            self.mark(step.number, causes.BACKWARD)
        return [finding for finding in findings if finding.name not in self._skip]

    def _differing(self, by_rank: Mapping[int, _Comparison]) -> dict[str, list[int]]:
        """For each tensor, the ranks that disagree with the first. One that has no match is left out."""
        first, differing = next(iter(by_rank.values())).checksums, {}
        for name in {name for each in by_rank.values() for name in each.checksums}:
            found = {rank: each.checksums.get(name) for rank, each in by_rank.items()}
            if len({each and each[1] for each in found.values()}) > 1:
                self._left_out.add(name)
                self._may_compare_weights &= name not in self._weights  # `skip=` differs between ranks
            elif ranks := [rank for rank, each in found.items() if each != first[name]]:
                differing[name] = ranks
        return differing

    def _used_suspects(self, sums: Mapping[str, int]) -> set[str]:
        """Without state that is carried for each sample, such as a recurrent layer's."""
        return {
            name
            for name in (self._trace.used if self._trace else ())
            for tensor, before in [self._suspects[name]]
            if sums.get(name) == before or self._batch_sizes.isdisjoint(tensor.shape[:-1][:2])
        }

    def _start_over(self, step: int) -> None:
        self.post_forward()
        self._is_watching, self._suspects, self._trace, self._last_equal = False, {}, None, step
        self._unsent.clear()
        self._received.clear()
        self._history.forget_marks()

    def _weights_finding(
        self, step: Step, names: list[str], ranks: list[int], first_rank: int, cause: DriftCause | None
    ) -> Finding:
        if cause == causes.FORWARD and not rescaled_by_forward(step.root).isdisjoint(names):
            cause = causes.MAX_NORM
        cause = cause or DriftCause(
            f"They parted once, after step {self._last_equal}: forward and backward write no weights, and "
            "the optimizers' step counts and learning rates agree.",
            WEIGHTS_DRIFT.remedy,
        )
        others = f", as do {len(names) - 1} more parameters" if len(names) > 1 else ""
        return WEIGHTS_DRIFT.finding(
            common_module(names[:1]),
            cause.line,
            problem=f"At step {step.number}, {names[0]} differs between rank {first_rank} and "
            f"{ranks_phrase(ranks)}{others}. {cause.where}",
            action="the weights were left as they are, so the ranks now train different models.",
            fix=cause.remedy,
            parameters=names,
        )


def _buffers_finding(names: list[str]) -> Finding:
    return LEARNED_BUFFER.finding(
        common_module(names),
        problem=f"Each rank changes {listed(names)} in its own way. {LEARNED_BUFFER.why}",
        action="the first rank's copy replaces the others after each backward pass, as in stock DDP.",
        parameters=names,
    )


def _leading_sizes(tensor: torch.Tensor) -> Sequence[int]:
    """Those that may be the batch size. The last dimension holds features, unless it holds token ids."""
    if tensor.is_nested:
        return ()
    return tensor.shape[: 1 if tensor.is_floating_point() and tensor.ndim < 3 else 2]
