"""Remembers what the trials decided, for each structure of arguments and state of the model."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ...replicas.plan import Plan
from ...replicas.writes import Write
from .splitting import Split
from .trial import Decision

_MOST_VARIANTS = 8
_MOST_STRUCTURES = 512


class Situation(NamedTuple):
    structure: Hashable
    # Numbers and strings may choose a branch, or be new on every call. The first few are each tried.
    variant: Hashable


class Decisions:
    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Hashable, Decision]] = {}
        self._retries: dict[Hashable, int] = {}
        self._written_names: set[str] = set()  # forward's own counters are not settings

    def situation(
        self, entry: str, split: Split, located: tuple[Plan, list[Any]], modes: Hashable
    ) -> Situation:
        plan, objects = located
        switches, settings = [], list(split.constants)
        for name, value in _plain_attributes(plan, objects):
            if type(value) is bool:
                switches.append(value)
            elif name not in self._written_names:
                settings.append(value == 0 if type(value) is float else value)
        return Situation((entry, split.structure, plan.signature, tuple(switches), modes), tuple(settings))

    def get(self, situation: Situation) -> Decision | None:
        variants = self._known.get(situation.structure, {})
        if situation.variant in variants or len(variants) < _MOST_VARIANTS:
            return variants.get(situation.variant)
        return min(reversed(variants.values()), key=lambda decision: decision.splits)

    def remember(self, situation: Situation, decision: Decision) -> None:
        if len(self._known) >= _MOST_STRUCTURES:
            self._known.clear()
        variants = self._known.setdefault(situation.structure, {})
        variants.pop(situation.variant, None)
        variants[situation.variant] = decision
        if len(variants) > _MOST_VARIANTS:
            del variants[next(iter(variants))]

    def note_write(self, write: Write) -> None:
        if isinstance(write.key, str):
            self._written_names.add(write.key)

    def count_retry(self, situation: Situation) -> int:
        self._retries[situation.structure] = self._retries.get(situation.structure, 0) + 1
        return self._retries[situation.structure]


def _plain_attributes(plan: Plan, objects: list[Any]) -> Iterator[tuple[str, Any]]:
    for node, module in zip(plan.nodes, objects, strict=True):
        if node.parent >= 0:
            return
        yield from (
            (name, value) for name, value in vars(module).items() if type(value) in (bool, int, float, str)
        )
