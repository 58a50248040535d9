"""Warns when all ranks train on the same batches, as they do with a loader that is not sharded."""

from collections.abc import Mapping
from typing import NamedTuple

from ...comm.collectives import checksums, is_plain, is_readable
from ...reporting import Finding, Rule
from ...utils.trees import tensors_in
from .base import Monitor, Step

IDENTICAL_BATCHES = Rule(
    name="identical-batches",
    what="All ranks train on the same batches.",
    why="They repeat each other's work, and the result is that of one device.",
    example="for batch in DataLoader(dataset): ...",
    remedy="loader = ddpfix.shard(loader)",
    patched=False,
)
_STEPS_TO_COMPARE = 3  # one equal batch may be a warm-up
_MAX_INPUTS = 32


class _BatchChecksums(NamedTuple):
    """Of one rank's inputs since the last step, and of the gradients that they gave."""

    inputs: list[int]
    gradients: list[int]


class IdenticalBatches(Monitor[_BatchChecksums]):
    """Equal gradients or equal inputs show equal batches. One step with different batches ends the check."""

    rule = IDENTICAL_BATCHES

    def __init__(self) -> None:
        self._inputs: list[int] = []
        self._last_inputs: list[int] = []
        self._batches_differed = False

    def pre_forward(self, step_number: int, inputs: object) -> None:
        if self._compares(step_number) and len(self._inputs) < _MAX_INPUTS:
            self._inputs += checksums([tensor for tensor in tensors_in(inputs) if is_readable(tensor)])

    def is_due(self, step: Step) -> bool:
        return step.has_all_ranks and self._compares(step.number)

    def collect(self, step: Step) -> _BatchChecksums:
        gradients = [parameter.grad for parameter in step.params.parameters]
        plain = [gradient for gradient in gradients if gradient is not None and is_plain(gradient)]
        return _BatchChecksums(self._inputs, checksums(plain))

    def check(self, step: Step, by_rank: Mapping[int, _BatchChecksums]) -> Finding | None:
        first, *others = by_rank.values()
        same_gradients = first.gradients and all(each.gradients == first.gradients for each in others)
        # Dropout makes the gradients of equal batches differ, so the inputs count too. They count only if
        # they change from step to step: a constant input, such as a graph, is the same on every rank anyway.
        same_inputs = first.inputs and all(each.inputs == first.inputs for each in others)
        inputs_changed = first.inputs != self._last_inputs
        self._last_inputs, self._inputs = self._inputs, []
        self._batches_differed = not (others and (same_gradients or (same_inputs and inputs_changed)))
        if self._batches_differed or step.number < _STEPS_TO_COMPARE:
            return None
        return self.rule.finding(
            problem=f"All ranks had the same batch in the first {step.number} steps. {self.rule.why}",
            action="the batches were left as they are.",
            fix=f"{self.rule.remedy}. If the inputs are noise, as a generator's are, give each rank its own "
            "seed instead: torch.manual_seed(torch.initial_seed() + ddpfix.rank())",
        )

    def _compares(self, step_number: int) -> bool:
        return step_number <= _STEPS_TO_COMPARE and not self._batches_differed
