"""Warns of trainable parameters that no rank gives a gradient."""

from collections.abc import Mapping

from ...reporting import Finding, Rule
from ...reporting.wording import listed
from ..param_table import common_module
from .base import Monitor, Step

NEVER_TRAINED = Rule(
    name="never-trained",
    what="No rank has given a trainable parameter a gradient in the first steps.",
    why="That may be a bug in the model, such as a stray detach(), which stock DDP would have stopped at.",
    example="self.pooler = nn.Linear(768, 768)  # and forward never calls it",
    remedy="Use it in the loss, remove it, or freeze it with requires_grad_(False).",
    patched=False,
)
_STEPS_TO_WAIT = 5


class NeverTrained(Monitor[None]):
    """Collects nothing: the exchange has told every rank which gradients exist, also under `Join`."""

    rule = NEVER_TRAINED

    def __init__(self) -> None:
        self._trained: set[str] = set()

    def is_due(self, step: Step) -> bool:
        return step.number <= _STEPS_TO_WAIT

    def check(self, step: Step, by_rank: Mapping[int, None]) -> Finding | None:
        params = step.params
        self._trained.update(name for name, kind in zip(params.names, step.gradients, strict=True) if kind)
        self._trained.update(params.names[index] for index in step.reached)
        pairs = zip(params.names, params.parameters, strict=True)
        names = [name for name, parameter in pairs if parameter.requires_grad and name not in self._trained]
        if step.number < _STEPS_TO_WAIT or not names:
            return None
        return self.rule.finding(
            common_module(names),
            problem=f"No rank gave {listed(names)} a gradient in the first {step.number} steps. "
            + self.rule.why,
            action="training goes on, and they stay as they are until something uses them.",
            parameters=names,
        )
