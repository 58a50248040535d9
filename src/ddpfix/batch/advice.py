"""Puts a trial's decision into words, with the override to write."""

from torch import nn

from ..reporting import Finding, Reporter
from .plan import Decision
from .rules import RUNS_WHOLE, UNCHECKED_SPLIT
from .scatter import Scatter
from .trial.stock_faults import line_of_forward


def publish(reporter: Reporter, model: nn.Module, split: Scatter, decision: Decision) -> None:
    if not decision.splits:
        reporter.add(_runs_whole(model, split, decision))
    elif decision.reason:
        reporter.add(_unchecked(model, split, decision))
    elif decision.rules is not None:
        reporter.note(f"A trial gave the one-device result with {_describe(split)}.")
    for finding in decision.repaired:
        reporter.add(finding)
    for note in decision.notes:
        reporter.note(note)


def _runs_whole(model: nn.Module, split: Scatter, decision: Decision) -> Finding:
    if decision.override is not None:
        fix = f"ddpfix.prepare(model, split={dict(decision.override)}), which passed the trial"
    else:
        name = decision.path.partition("<")[0].replace("'", "").replace("[", ".").replace("]", "")
        gather = f", gather={{{name.removeprefix('output.')!r}: ...}}" if name.startswith("output") else ""
        fix = f"launch with torchrun, or insist with ddpfix.prepare(model, split={split.divided}{gather})"
    return RUNS_WHOLE.finding(
        "",
        decision.location or line_of_forward(model),
        problem=f"With {_describe(split)}, {_why(decision)}.",
        action="calls like this run whole on the first GPU.",
        fix=fix,
    )


def _unchecked(model: nn.Module, split: Scatter, decision: Decision) -> Finding:
    return UNCHECKED_SPLIT.finding(
        "",
        line_of_forward(model),
        problem=f"The guess, {_describe(split)}, is unchecked: {decision.reason}.",
        action="calls like this are split as guessed.",
        fix=f"if that is right, say so with ddpfix.prepare(model, split={split.divided})",
    )


def _why(decision: Decision) -> str:
    return (
        f"{decision.path.partition('<')[0]} cannot be joined: {decision.reason}"
        if decision.path
        else decision.reason
    )


def _describe(split: Scatter) -> str:
    return ", ".join(f"`{path}` split along dim {dim}" for path, dim in split.divided.items())
