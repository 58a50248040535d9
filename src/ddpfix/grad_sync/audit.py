"""Compares the ranks on the first steps, then ever more rarely, for faults that no reducer sees."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..comm.channel import Channel
from ..comm.collectives import checksums, is_plain
from ..reporting import Finding
from ..reporting.wording import listed, ranks_phrase
from ..torch_private.reducer import keeps_batch_statistics
from ..utils.trees import tensors_in
from . import rules
from .evidence import common_module
from .param_table import ParamTable

FIRST_STEPS = 8
_LONGEST_GAP = 1024
_STEPS_TO_TRAIN = 5
_STEPS_OF_SAME_BATCH = 3  # one alone may be a warm-up
_MAX_INPUTS = 32


def is_audited(step: int) -> bool:
    return step <= FIRST_STEPS or step & (step - 1) == 0 or step % _LONGEST_GAP == 0


class _Sums(NamedTuple):
    weights: list[int]
    buffers: list[int]
    inputs: list[int]
    gradients: list[int]


class Audit:
    def __init__(self, skip: Collection[str]) -> None:
        self._done = set(skip)  # each finding is made once
        self._inputs: list[int] = []
        self._last_inputs: list[int] = []
        self._trained: set[str] = set()

    def saw_inputs(self, arguments: Any, step: int) -> None:
        if self._compares_batches(step) and len(self._inputs) < _MAX_INPUTS:
            self._inputs += checksums([tensor for tensor in tensors_in(arguments) if _is_readable(tensor)])

    def never_trained(self, params: ParamTable, states: bytes, step: int) -> list[Finding]:
        if step > _STEPS_TO_TRAIN or rules.NEVER_TRAINED.name in self._done:
            return []
        self._trained.update(name for name, state in zip(params.names, states, strict=True) if state)
        pairs = zip(params.names, params.parameters, strict=True)
        names = [name for name, parameter in pairs if parameter.requires_grad and name not in self._trained]
        if step < _STEPS_TO_TRAIN or not names:
            return []
        problem = (
            f"No rank gave {listed(names)} a gradient in the first {step} steps. {rules.NEVER_TRAINED.why}"
        )
        action = "training goes on, and they stay as they are until something uses them."
        return [
            rules.NEVER_TRAINED.finding(
                common_module(names), problem=problem, action=action, parameters=names
            )
        ]

    def compare(
        self,
        root: nn.Module,
        params: ParamTable,
        buffers: dict[str, torch.Tensor],
        channel: Channel,
        step: int,
    ) -> list[Finding]:
        """Before this step's gradients and buffers are made equal."""
        weights = dict(zip(params.names, params.parameters, strict=True))
        gradients = [weight.grad for weight in weights.values()] if self._compares_batches(step) else []
        weights = {name: weights[name] for name in params.names if is_plain(weights[name])}
        if rules.WEIGHTS_DRIFT.name in self._done:
            weights = {}
        learned = {} if rules.LEARNED_BUFFER.name in self._done else _without_statistics(root, buffers)
        own = _Sums(
            checksums(list(weights.values())),
            checksums(list(learned.values())),
            self._inputs,
            checksums([gradient for gradient in gradients if gradient is not None and is_plain(gradient)]),
        )
        sums: list[_Sums] = channel.gather(own, "the end of backward")
        drifted = _differing(list(weights), [each.weights for each in sums], channel.ranks)
        findings = [
            *self._drift({name: drifted[name] for name in params.declared if name in drifted}, channel, step),
            *self._learned_buffers(_differing(list(learned), [each.buffers for each in sums], channel.ranks)),
            *self._identical_batches(sums, step),
        ]
        self._done.update(finding.name for finding in findings)
        self._last_inputs, self._inputs = self._inputs, []
        return findings

    def _compares_batches(self, step: int) -> bool:
        return step <= _STEPS_OF_SAME_BATCH and rules.IDENTICAL_BATCHES.name not in self._done

    @staticmethod
    def _drift(drifted: dict[str, list[int]], channel: Channel, step: int) -> list[Finding]:
        if not drifted:
            return []
        first, ranks = next(iter(drifted.items()))
        others = f", as do {len(drifted) - 1} more parameters" if len(drifted) > 1 else ""
        problem = (
            f"At step {step}, {first} differs between rank {channel.ranks[0]} and {ranks_phrase(ranks)}"
            f"{others}. {rules.WEIGHTS_DRIFT.why}"
        )
        action = "the weights were left as they are, so the ranks now train different models."
        return [
            rules.WEIGHTS_DRIFT.finding(
                common_module([first]), problem=problem, action=action, parameters=drifted
            )
        ]

    @staticmethod
    def _learned_buffers(names: Collection[str]) -> list[Finding]:
        if not names:
            return []
        problem = f"Each rank changes {listed(names)} in its own way. {rules.LEARNED_BUFFER.why}"
        action = "the first rank's copy replaces the others after each backward pass, as in stock DDP."
        return [
            rules.LEARNED_BUFFER.finding(
                common_module(names), problem=problem, action=action, parameters=names
            )
        ]

    def _identical_batches(self, sums: list[_Sums], step: int) -> list[Finding]:
        if not self._compares_batches(step):
            return []
        first = sums[0]
        # Dropout makes the gradients differ. An input that never changes, such as a graph, says nothing.
        same_gradients = first.gradients and all(each.gradients == first.gradients for each in sums)
        same_inputs = first.inputs and all(each.inputs == first.inputs for each in sums)
        if len(sums) == 1 or not (same_gradients or (same_inputs and first.inputs != self._last_inputs)):
            self._done.add(rules.IDENTICAL_BATCHES.name)
        elif step == _STEPS_OF_SAME_BATCH:
            problem = f"All ranks had the same batch in the first {step} steps. {rules.IDENTICAL_BATCHES.why}"
            return [
                rules.IDENTICAL_BATCHES.finding(problem=problem, action="the batches were left as they are.")
            ]
        return []


def _is_readable(tensor: torch.Tensor) -> bool:
    try:
        return is_plain(tensor) and tensor.data_ptr() != 0
    except RuntimeError:  # under vmap
        return False


def _without_statistics(root: nn.Module, buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    exempt = (
        {path for path, module in root.named_modules() if keeps_batch_statistics(module)} if buffers else ()
    )
    return {name: buffer for name, buffer in buffers.items() if name.rpartition(".")[0] not in exempt}


def _differing(names: Sequence[str], sums: Sequence[list[int]], ranks: Sequence[int]) -> dict[str, list[int]]:
    """For each name, the ranks that disagree with the first."""
    differing: dict[str, list[int]] = {}
    for rank, own in zip(ranks, sums, strict=True):
        if own != sums[0]:
            for name, one, other in zip(names, sums[0], own, strict=True):
                if one != other:
                    differing.setdefault(name, []).append(rank)
    return differing
