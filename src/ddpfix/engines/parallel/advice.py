"""Puts a trial's decision into words, with the override to write."""

import inspect
from typing import Any

from torch import nn

from ...reporting import Finding, Location
from .rules import RUNS_WHOLE, UNCHECKED_SPLIT
from .splitting import Split
from .trial import Decision


def line_of_forward(model: nn.Module) -> Location | None:
    forward: Any = inspect.unwrap(model.forward)
    code = getattr(forward, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def runs_whole(model: nn.Module, split: Split, decision: Decision) -> Finding:
    if decision.override is not None:
        fix = f"ddpfix.prepare(model, split={dict(decision.override)}), which passed the trial"
    else:
        name = decision.path.partition("<")[0].replace("'", "").replace("[", ".").replace("]", "")
        gather = f", gather={{{name.removeprefix('output.')!r}: ...}}" if name.startswith("output") else ""
        fix = f"launch with torchrun, or insist with ddpfix.prepare(model, split={split.divided}{gather})"
    return RUNS_WHOLE.finding(
        "",
        decision.location or line_of_forward(model),
        problem=f"With {describe(split)}, {why(decision)}.",
        action="calls like this run whole on the first GPU.",
        fix=fix,
    )


def unchecked(model: nn.Module, split: Split, decision: Decision) -> Finding:
    return UNCHECKED_SPLIT.finding(
        "",
        line_of_forward(model),
        problem=f"The guess, {describe(split)}, is unchecked: {decision.reason}.",
        action="calls like this are split as guessed.",
        fix=f"if that is right, say so with ddpfix.prepare(model, split={split.divided})",
    )


def why(decision: Decision) -> str:
    return (
        f"{decision.path.partition('<')[0]} cannot be joined: {decision.reason}"
        if decision.path
        else decision.reason
    )


def describe(split: Split) -> str:
    return ", ".join(f"`{path}` split along dim {dim}" for path, dim in split.divided.items())
