"""Tells the user of a trial's plan, and applies `split=` to it."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn

from ..reporting import Finding, Location, Reporter
from .plan import Basis, RunWhole, SplitPlan, Verified
from .rules import RUNS_WHOLE, UNCHECKED_SPLIT
from .scatter import Scatter
from .trial.stock_faults import line_of_forward


def report_and_choose(
    reporter: Reporter,
    model: nn.Module,
    scatter: Scatter,
    plan: SplitPlan,
    skip: Collection[str],
    devices: Sequence[torch.device] = (),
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

    if isinstance(plan, RunWhole) and plan.full_gpus:
        reporter.advise(_full_gpus(plan.full_gpus, [each.index for each in devices], line))
    elif isinstance(plan, RunWhole):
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


def _full_gpus(full: Sequence[int], gpus: Sequence[int], line: Location | None) -> Finding:
    names = " and ".join(f"cuda:{index}" for index in full)
    others = [] if gpus[0] in full else [index for index in gpus[1:] if index not in full]
    return RUNS_WHOLE.finding(
        "",
        line,
        problem=f"A split call ran out of memory on {names}, and the whole call fits on cuda:{gpus[0]}.",
        action="calls like this run whole on the first GPU.",
        fix=f"free some memory on {names}, or pass device_ids={[gpus[0], *others]}",
    )


def _why(plan: RunWhole) -> str:
    return f"{plan.path.partition('<')[0]} cannot be joined: {plan.reason}" if plan.path else plan.reason


def _describe(scatter: Scatter) -> str:
    return ", ".join(f"`{path}` split along dim {dim}" for path, dim in scatter.dims.items())
