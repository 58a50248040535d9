"""Puts a plan into words, with the override to write."""

from torch import nn

from ..reporting import Finding, Reporter
from .plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from .rules import RUNS_WHOLE, UNCHECKED_SPLIT
from .scatter import Scatter
from .trial.stock_faults import line_of_forward


def report_plan(reporter: Reporter, model: nn.Module, scatter: Scatter, plan: SplitPlan) -> None:
    if isinstance(plan, RunWhole):
        reporter.add(_runs_whole(model, scatter, plan))
    elif isinstance(plan, Verified):
        reporter.note(f"A trial gave the one-device result with {_describe(scatter)}.")
        for finding in plan.stock_faults:
            reporter.add(finding)
        for note in plan.notes:
            reporter.note(note)
    elif plan.basis is Basis.INCONCLUSIVE:
        reporter.add(_unchecked(model, scatter, plan))


def _runs_whole(model: nn.Module, scatter: Scatter, plan: RunWhole) -> Finding:
    if plan.override is not None:
        fix = f"ddpfix.prepare(model, split={dict(plan.override)}), which passed the trial"
    else:
        name = plan.path.partition("<")[0].replace("'", "").replace("[", ".").replace("]", "")
        gather = f", gather={{{name.removeprefix('output.')!r}: ...}}" if name.startswith("output") else ""
        fix = f"launch with torchrun, or insist with ddpfix.prepare(model, split={scatter.dims}{gather})"
    return RUNS_WHOLE.finding(
        "",
        plan.location or line_of_forward(model),
        problem=f"With {_describe(scatter)}, {_why(plan)}.",
        action="calls like this run whole on the first GPU.",
        fix=fix,
    )


def _unchecked(model: nn.Module, scatter: Scatter, plan: Unverified) -> Finding:
    return UNCHECKED_SPLIT.finding(
        "",
        line_of_forward(model),
        problem=f"The guess, {_describe(scatter)}, is unchecked: {plan.reason}.",
        action="calls like this are split as guessed.",
        fix=f"if that is right, say so with ddpfix.prepare(model, split={scatter.dims})",
    )


def _why(plan: RunWhole) -> str:
    return f"{plan.path.partition('<')[0]} cannot be joined: {plan.reason}" if plan.path else plan.reason


def _describe(scatter: Scatter) -> str:
    return ", ".join(f"`{path}` split along dim {dim}" for path, dim in scatter.dims.items())
