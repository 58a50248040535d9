"""Turns what the ranks saw into findings, and into the keywords that stock DDP would need."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..reporting import Location, Reporter, Rule
from ..reporting.wording import counted, listed, ranks_phrase
from ..torch_private.reducer import buffer_sync_counts_as_write
from . import rules
from .buffers import NO_BUFFERS
from .keywords import without_buffer_sync
from .param_table import common_module
from .status import NoUsage, Status
from .usage import Usage

_MAX_STEPS_KEPT = 8
_MAX_GROUPS_SHOWN = 3
_NO_PARAMETER = ""  # the key of a fault that concerns the whole model


@dataclass
class _Occurrences:
    """One kind of fault: for each parameter, the ranks and the first steps that showed it."""

    rule: Rule
    verb: str
    action: str
    seen: dict[str, tuple[set[int], set[int]]] = field(default_factory=dict)
    line: Location | None = None
    module: str | None = None
    has_changed: bool = False  # since it was last published

    def add(
        self, names: Collection[str], ranks: Collection[int], step: int, line: Location | None = None
    ) -> None:
        for name in names:
            known_ranks, steps = self.seen.setdefault(name, (set(), set()))
            if not known_ranks.issuperset(ranks) or len(steps) < _MAX_STEPS_KEPT:
                known_ranks.update(ranks)
                steps.add(step)
                self.has_changed = True
        if names and line and not self.line:
            self.line, self.has_changed = line, True

    def sentence(self, names: Collection[str] = ()) -> str:
        groups: dict[str, list[str]] = {}
        for name in names or self.seen:
            ranks, steps = self.seen[name]
            when = f"on {ranks_phrase(ranks)} at {counted('step', steps)}" if ranks else "in the example"
            groups.setdefault(when, []).append(name)
        parts = [f"{listed(group)} {self.verb} {when}".strip() for when, group in groups.items()]
        rest = "; and so on" if len(parts) > _MAX_GROUPS_SHOWN else ""
        return f"{'; '.join(parts[:_MAX_GROUPS_SHOWN])}{rest}."

    def publish(self, reporter: Reporter) -> None:
        # The reporter revises a finding by its name and module, so the module must not change later.
        if self.module is None:
            self.module = common_module(self.seen)
        inside = [name for name in self.seen if name.startswith(f"{self.module}.")]
        for module, names in (
            (self.module, inside),
            ("", [name for name in self.seen if name not in inside]),
        ):
            if names:
                problem = f"{self.sentence(names)} {self.rule.why}"
                parameters = filter(None, names)
                reporter.revise(
                    self.rule.finding(
                        module, self.line, problem=problem, action=self.action, parameters=parameters
                    )
                )


class Evidence:
    """What all steps so far say about how stock DDP would train one model. It never affects the exchange."""

    def __init__(self) -> None:
        exchanged = "gradients are exchanged when the backward pass ends, wherever they come from."
        self._skipped = _Occurrences(
            rules.UNUSED_PARAMETER,
            "got no gradient",
            "no rank waits for it. If none used it, its grad stays None.",
        )
        self._outside = _Occurrences(
            rules.USED_OUTSIDE_FORWARD, "got a gradient from outside forward", exchanged
        )
        self._nested = _Occurrences(rules.REENTRANT_BACKWARD, "got a gradient in a nested pass", exchanged)
        self._bypassed = _Occurrences(
            rules.FORWARD_BYPASSED, "A backward pass had no forward of its own", exchanged
        )
        self._changed = _Occurrences(
            rules.PARAMETERS_CHANGED, "trained after a change", "the reducer was rebuilt."
        )
        self._buffers = _Occurrences(
            rules.BUFFERS_OUT_OF_STEP,
            "The buffers or the calls did not match",
            "buffers are copied after backward, by name, where their shapes agree.",
        )
        self._all = (self._skipped, self._outside, self._nested, self._bypassed, self._changed, self._buffers)
        # The (skipped, repeated) parameters of a pass. Two are enough to rule out static_graph=True.
        self._patterns: set[tuple[tuple[int, ...], tuple[int, ...]]] = set()
        self._is_repeated = False  # a parameter got several gradients in one pass
        self._accumulates = False  # an exchange covered several forwards or passes
        self._is_left_out = False  # one rank's pass did not reach the model
        self._defeats_search = False  # see `Usage`
        self._repeats_buffer_sync = False  # stock DDP would broadcast buffers twice before one backward
        self._published: tuple[object, ...] | None = None

    def record(self, usage: Usage, names: Sequence[str], ranks: Collection[int], step: int) -> None:
        """One backward pass that `ranks` had in common. A dry run has no ranks."""
        self._skipped.add([names[index] for index in usage.skipped], ranks, step)
        self._outside.add([names[index] for index in usage.outside], ranks, step, usage.outside_line)
        self._changed.add([names[index] for index in usage.changed], ranks, step)
        self._nested.add([names[index] for index in usage.nested], ranks, step, usage.nested_line)
        self._bypassed.add([_NO_PARAMETER] * usage.bypassed, ranks, step, usage.bypass_line)
        self._is_repeated |= bool(usage.repeated)
        self._accumulates |= usage.accumulates or usage.has_several_forwards
        self._defeats_search |= usage.defeats_search
        if len(self._patterns) < 2:
            self._patterns.add((usage.skipped, usage.repeated))

    def record_exchange(self, statuses: Mapping[int, Status], names: Sequence[str], step: int) -> None:
        """`statuses`: by global rank, without the ranks that have joined."""
        first_rank, first = next(iter(statuses.items()))
        by_usage: dict[Usage, list[int]] = {}
        for rank, status in statuses.items():
            has_buffers = status.buffers != NO_BUFFERS
            if isinstance(status.usage, Usage):
                by_usage.setdefault(status.usage, []).append(rank)
                self._repeats_buffer_sync |= has_buffers and status.usage.has_several_forwards
            self._is_left_out |= status.usage is NoUsage.NOT_REACHED
            has_other_calls = has_buffers and status.calls != first.calls
            if status.buffers != first.buffers or has_other_calls:
                self._buffers.add([_NO_PARAMETER], [first_rank, rank], step)
        for usage, ranks in by_usage.items():
            self.record(usage, names, ranks, step)

    def publish(self, reporter: Reporter) -> None:
        """Bring the report up to date, if anything is new."""
        verdict = self._advice(), self._is_repeated, self._repeats_buffer_sync
        if verdict == self._published and not any(occurrences.has_changed for occurrences in self._all):
            return
        self._published = verdict
        # One reentrant checkpoint to a layer is fine with stock DDP, as long as nothing is skipped.
        is_harmless = not (self._is_repeated or self._skipped.seen)
        faults = [each for each in self._all if each.seen and not (each is self._nested and is_harmless)]
        for occurrences in self._all:
            if occurrences in faults and (occurrences.has_changed or occurrences.module is None):
                occurrences.publish(reporter)
            occurrences.has_changed = False
        kwargs, reason = self._advice()
        breaks_backward = self._repeats_buffer_sync and buffer_sync_counts_as_write()
        if kwargs is not None and (self._buffers.seen or breaks_backward):
            kwargs |= without_buffer_sync()
            reason += (
                " In this torch, a second forward overwrites buffers that the first saved." * breaks_backward
            )
        reporter.ddp_kwargs = kwargs
        reporter.ddp_evidence = " ".join([*(occurrences.sentence() for occurrences in faults), reason])

    def _advice(self) -> tuple[dict[str, Any] | None, str]:
        """The keywords that stock DDP needs, or None if none will do, and the reason."""
        if self._is_left_out:
            return (
                None,
                "One rank's backward pass left out the whole model, so stock DDP would wait for ever.",
            )
        if self._bypassed.seen or self._changed.seen:
            return None, "Stock DDP would not exchange those gradients, whatever its flags."
        if not self._skipped.seen and not self._is_repeated:
            return (
                {},
                "Every parameter got one gradient in each step so far, so no flag is needed.",
            )
        if self._defeats_search:
            return None, "DDP's flags need a backward pass through outputs in a tuple, a list or a dict."
        if not (self._outside.seen or self._nested.seen):
            return {"find_unused_parameters": True}, "DDP's search for unused parameters finds these."
        twice = 'find_unused_parameters=True would raise "marked ready twice"'
        if len(self._patterns) == 1 and not self._accumulates:
            return {
                "static_graph": True
            }, f"{twice}. static_graph=True holds only while every step is like these."
        return (
            None,
            f"{twice}, and static_graph=True needs one forward, the same in every step and on every rank.",
        )
