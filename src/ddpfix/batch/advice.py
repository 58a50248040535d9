"""Tells the user of a trial's plan, and applies `split=` to it."""

from collections.abc import Callable, Collection

from torch import nn

from ..reporting import Finding, Reporter
from .plan import Basis, RunWhole, SplitPlan, Verified
from .rules import RUNS_WHOLE, UNCHECKED_SPLIT
from .scatter import Scatter
from .trial.stock_faults import line_of_forward


def report_and_choose(
    reporter: Reporter, model: nn.Module, scatter: Scatter, plan: SplitPlan, skip: Collection[str]
) -> SplitPlan:
    """Report a trial's plan. Returns the plan to follow, which is a split where `split=` insists."""
    line, how = line_of_forward(model), _describe(scatter)

    def warn_unchecked(problem: str, report: Callable[[Finding], None]) -> None:
        if UNCHECKED_SPLIT.name in skip:
            reporter.note(problem)
        else:
            report(
                UNCHECKED_SPLIT.finding(
                    "", line, problem=problem, action="calls like this are split even so."
                )
            )

    if isinstance(plan, RunWhole):
        if plan.forced_split is not None and not scatter.is_guess:
            warn_unchecked(f"split= asks for {how}, but then {_why(plan)}.", reporter.advise)
            return plan.forced_split
        action = "calls like this run whole on the first GPU. No split= or gather= was found that avoids it."
        fix = "launch with torchrun, or say that one GPU is enough with device_ids=[0]"
        problem = f"With {how}, {_why(plan)}."
        reporter.add(RUNS_WHOLE.finding("", plan.location or line, problem=problem, action=action, fix=fix))
    elif isinstance(plan, Verified):
        if plan.unchecked:
            warn_unchecked(
                f"With {how}, a trial gave the one-device result, but {plan.unchecked}.", reporter.advise
            )
        elif scatter.is_guess:
            reporter.note(f"A trial gave the one-device result with {how}.")
        for finding in plan.stock_faults if scatter.is_guess else ():
            reporter.add(finding)
        for note in plan.notes:
            reporter.note(note)
    elif plan.basis is Basis.INCONCLUSIVE and scatter.is_guess:
        warn_unchecked(f"The guess, {how}, is unchecked: {plan.reason}.", reporter.add)
    elif plan.basis is Basis.INCONCLUSIVE:
        reporter.note(f"split= asks for {how}, which is unchecked: {plan.reason}.")
    return plan


def _why(plan: RunWhole) -> str:
    return f"{plan.path.partition('<')[0]} cannot be joined: {plan.reason}" if plan.path else plan.reason


def _describe(scatter: Scatter) -> str:
    return ", ".join(f"`{path}` split along dim {dim}" for path, dim in scatter.dims.items())
