"""Compares one model between the ranks, within a few steps of any point in a run.

Every few steps each rank takes one `Digest` of all that has to be equal. It travels in the step's status as
soon as the host can read it, so nothing waits for the GPU. Only when the digests differ do the ranks compare
single tensors. If the cause is still unknown then, they watch one more step.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ...comm.channel import END_OF_BACKWARD, Channel
from ...comm.collectives import is_plain
from ...comm.digest import Digest, grouped, ordered_sum
from ...reporting import Finding
from ...torch_private.reducer import has_compiled
from ..monitors import Step
from ..param_table import ParamTable
from ..schedule import FIRST_STEPS, is_check_step
from . import causes, rules
from .causes import DriftCause, History, OptimizerStep, RankHistory
from .dependency_trace import DependencyTrace
from .digest_queue import DigestQueue, SentDigest
from .held_tensors import HeldTensors
from .initialisation import rescaled_by_forward
from .optimizers import Optimizers, learning_rates
from .rules import LEARNED_BUFFER, STATE_DRIFT, UNEXCHANGED_PARAMETER, WEIGHTS_DRIFT

_PERIOD = 6  # a GPU delivers a digest one step late, and finding the cause may take another step
_WATCHED_STEPS = 3  # most causes are there from the start


class _Comparison(NamedTuple):
    """What each rank sends once the digests have differed."""

    checksums: dict[str, tuple[int, tuple[int, ...]]]  # and shapes, by name
    history: RankHistory
    used: set[str]  # the suspected tensors that this step's gradients depend on


@dataclass
class _Watch:
    """The one step that is watched after digests have differed."""

    suspects: dict[str, int]  # the plain tensors that differed, each with its checksum
    trace: DependencyTrace | None = None


class DriftDetector:
    """Whether a collective follows depends only on what all ranks have sent."""

    def __init__(self, skip: Collection[str], owned: Collection[int]) -> None:
        """`owned`: a live view of the ids of the parameters that prepared models exchange."""
        self._skip = skip
        self._weights: dict[str, torch.Tensor] = {}
        self._grouped_weights: list[list[torch.Tensor]] = []
        self._held: HeldTensors | None = None
        self._optimizers, self._history, self._digests = Optimizers(owned), History(), DigestQueue()
        self._left_out: set[str] = set()  # reported, or not alike in shape on every rank
        self._unused: set[str] = set()  # they differ, but training did not depend on them when last traced
        self._compares_weights = WEIGHTS_DRIFT.name not in skip
        self.has_reported_weights = False
        # As in SAM: each rank perturbs its weights for a backward pass, and restores them before the step.
        self._is_perturbed = False
        self._last_equal = 0  # a step
        self._watch: _Watch | None = None

    def track(self, params: ParamTable) -> None:
        pairs = zip(params.names, params.parameters, strict=True)
        self._weights = {name: weight for name, weight in pairs if is_plain(weight)}
        self._grouped_weights = grouped(self._weights.values())
        self._left_out.update(params.ignored)
        self._history.forget_marks()
        self.post_forward()

    # One step, in order

    def pre_forward(self, step: int, inputs: object) -> None:
        self.post_forward()  # the last forward may have raised
        self.mark(step, causes.BETWEEN_STEPS)
        watch = self._watch
        # Compiled code would have to be compiled again for the subclass that a trace uses.
        if watch is not None and watch.suspects and watch.trace is None and not has_compiled():
            suspects = {name: each for name, each in self._held or () if name in watch.suspects}
            watch.trace = DependencyTrace(suspects, inputs)

    def post_forward(self) -> None:
        if self._watch is not None and self._watch.trace is not None:
            self._watch.trace.stop()

    def mark(self, step: int, part: DriftCause) -> None:
        """A part of the step has ended."""
        if self._is_watched(step):
            self._history.mark(step, part, self._grouped_weights)

    def digest_to_send(self, step: int, root: nn.Module) -> SentDigest | None:
        """When backward ends."""
        self.post_forward()  # backward may run inside forward
        self.mark(step, causes.BACKWARD)
        if is_check_step(step):
            self._held = HeldTensors(root)
            if step > FIRST_STEPS:
                self._unused.clear()  # training may depend on them by now, after a warm-up say
        self._take_digest(step, root)
        return self._digests.pop_ready()

    def check(self, step: Step, digests: Sequence[SentDigest | None], channel: Channel) -> list[Finding]:
        """Before the buffers are broadcast. All ranks call it."""
        if not step.has_all_ranks:  # a rank that has joined no longer steps its optimizer
            self._start_over(step.number, None)
            return []
        are_equal = self._digests.receive(digests)
        if self._watch is None and all(are_equal.values()):
            self._last_equal = max([self._last_equal, *are_equal])
            return []
        return [finding for finding in self._compare(step, channel) if finding.name not in self._skip]

    def pre_optimizer_step(self, step: int, root: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        known = self._optimizers.record_step(optimizer, root, step)
        if known.trains_model:
            reads_loss = isinstance(optimizer, torch.optim.LBFGS)
            record = OptimizerStep(step, known.name, known.line, learning_rates(optimizer), reads_loss)
            self._history.optimizer_steps.append(record)
            self.mark(step, causes.BETWEEN_STEPS)

    def post_optimizer_step(self, step: int, root: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        known = self._optimizers.record_step(optimizer, root, step)  # a closure may have run backward
        if known.trains_model and self._is_watched(step):
            gradients = (each.grad for each in self._weights.values())
            plain = grouped(each for each in gradients if each is not None and is_plain(each))
            self._history.mark(step, known.name, self._grouped_weights, Digest(plain))
        if known.trains_model and self._is_perturbed:
            self._take_digest(step, root)

    def _is_watched(self, step: int) -> bool:
        return self._watch is not None or step <= _WATCHED_STEPS

    def _take_digest(self, step: int, root: nn.Module) -> None:
        if (step > FIRST_STEPS and step % _PERIOD) or self._digests.has(step):
            return
        if self._held is None or self._held.is_outdated():
            self._held = HeldTensors(root)
        weights = self._grouped_weights if self._compares_weights else []
        self._digests.add(step, Digest(weights, list(self._other_tensors().values())))

    def _other_tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        if LEARNED_BUFFER.name not in self._skip or STATE_DRIFT.name not in self._skip:
            tensors.update(self._held or ())
        if UNEXCHANGED_PARAMETER.name not in self._skip:
            tensors.update((name, each) for name, each, _ in self._optimizers.outside_parameters())
        for name in self._left_out | self._unused:
            tensors.pop(name, None)
        return tensors

    # Once the digests have differed

    def _compare(self, step: Step, channel: Channel) -> list[Finding]:
        by_rank, sums = self._gather_comparisons(step, channel)
        differing, has_watched = self._differing(by_rank), self._watch is not None
        outside = {name: line for name, _, line in self._optimizers.outside_parameters() if name in differing}
        weights = [name for name in step.params.registration_order if name in differing]
        buffers = [name for name in step.buffers if name in differing]
        plain = sorted(differing.keys() - {*outside, *weights, *buffers})
        findings = []

        histories = {rank: each.history for rank, each in by_rank.items()}
        cause = causes.find_cause(histories) if weights else None
        if weights and causes.agreed_after_last_step(histories.values()):
            self._is_perturbed |= has_watched  # or else they have only just parted, and the next step tells
        elif weights and (has_watched or cause not in (None, causes.BETWEEN_STEPS)):  # that may be undone
            if cause == causes.FORWARD and not rescaled_by_forward(step.root).isdisjoint(weights):
                cause = causes.MAX_NORM
            cause = cause or causes.parted_once(self._last_equal)
            ranks = [channel.ranks[0], *differing[weights[0]]]
            findings.append(rules.weights_finding(step.number, weights, ranks, cause))
            self.has_reported_weights, self._compares_weights = True, False
        if buffers:
            findings.append(rules.buffers_finding(buffers))
            self._left_out.update(step.buffers)
        if outside:
            findings.append(rules.outside_finding(outside))
            self._left_out.update(outside)
        if has_watched:
            used = [name for name in plain if any(name in each.used for each in by_rank.values())]
            if used and not self.has_reported_weights:  # what comes from different weights differs too
                findings.append(rules.state_finding(used))
            self._left_out.update(used)
            self._unused.update(plain)

        is_open = not has_watched and (plain or (weights and self._compares_weights))
        self._start_over(step.number, _Watch({name: sums[name] for name in plain}) if is_open else None)
        return findings

    def _gather_comparisons(
        self, step: Step, channel: Channel
    ) -> tuple[dict[int, _Comparison], dict[str, int]]:
        """Each rank's, and this rank's checksums. It waits for the GPU."""
        tensors = (self._weights if self._compares_weights else {}) | self._other_tensors()
        sums, used = {name: int(ordered_sum(each)) for name, each in tensors.items()}, set()
        if self._watch is not None and self._watch.trace is not None:
            changed = [name for name, before in self._watch.suspects.items() if sums.get(name) != before]
            used = self._watch.trace.used(changed)
        checksums = {name: (sums[name], tuple(each.shape)) for name, each in tensors.items()}
        own = _Comparison(checksums, self._history.record(self._last_equal, step.number), used)
        gathered = channel.all_gather(own, "the checksum of each tensor", END_OF_BACKWARD)
        return dict(zip(channel.ranks, gathered, strict=True)), sums

    def _differing(self, by_rank: Mapping[int, _Comparison]) -> dict[str, list[int]]:
        """For each tensor, the ranks that disagree with the first. One that has no match is left out."""
        first, differing = next(iter(by_rank.values())).checksums, {}
        for name in {name for each in by_rank.values() for name in each.checksums}:
            found = {rank: each.checksums.get(name) for rank, each in by_rank.items()}
            if len({each and each[1] for each in found.values()}) > 1:
                self._left_out.add(name)
                self._compares_weights &= name not in self._weights  # `skip=` differs between ranks
            elif ranks := [rank for rank, each in found.items() if each != first[name]]:
                differing[name] = ranks
        return differing

    def _start_over(self, step: int, watch: _Watch | None) -> None:
        self.post_forward()
        self._watch, self._digests = watch, DigestQueue()
        if watch is None:
            self._last_equal = step
            self._history.forget_marks()
        else:
            self._history.forget_marks(before=step)
            self.mark(step, causes.BACKWARD)
