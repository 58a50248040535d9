"""Finds a model's multi-GPU faults in one process, with no GPU, and leaves no trace."""

from typing import Any

from torch import nn

from ..inspection.ownership import is_users_file
from ..options import Options, check_module
from ..patches.dtype_probe import DtypeProbe
from ..patches.patcher import Patcher
from ..reporting import Finding, Layout, Location, Report, Reporter
from ..reporting.locations import quoted
from ..unsupported import find_unsupported
from ..wrapping import inside_wrappers
from .example import try_example

_WITHOUT_EXAMPLE = (
    "Without an example, only bytecode and references were read. That does not show tensors made on the "
    "wrong device, unused parameters, parameters used outside forward, reentrant checkpoints, or whether "
    "the batch can be split, and ddp_kwargs is a default."
)
_ONE_PROCESS = (
    "One process does not show what differs between ranks or steps: branches, buffers, devices, and "
    "parameters that change later. ddpfix.verify trains on several."
)


def diagnose(model: nn.Module, example: Any = None) -> Report:
    """The findings that `prepare` would make.

    Args:
        example: a batch (a tensor, a tuple of arguments or a mapping of keyword arguments), or a
            function that takes the model and returns a loss. It runs on a copy of the model.
    """
    check_module(model, "diagnose")
    return examine(inside_wrappers(model)[0], example, Options())


def examine(model: nn.Module, example: Any, options: Options) -> Report:
    reporter = Reporter(type(model).__name__, quiet=True, describe=lambda: Layout(devices=""))
    if (unsupported := find_unsupported(model)) is not None:
        reporter.add(unsupported.finding())
        return reporter.report()
    patcher = Patcher(reporter, options.skip)
    patcher.inspect(model)
    if example is None:
        reporter.note(_WITHOUT_EXAMPLE)
    else:
        try_example(model, example, patcher, reporter, options)
        for finding in reporter.withdraw_foreseen(_is_a_librarys_probe):
            reporter.note(
                f"{finding.name}: {quoted(Location(finding.file or '', finding.line or 0))} would fail in a "
                "stock replica, but the example does not run it. prepare patches it for inputs that do."
            )
        reporter.note(_ONE_PROCESS)
    return reporter.report()


def _is_a_librarys_probe(finding: Finding) -> bool:
    """A library has many branches that this model never takes, and a run confirms every probe it meets."""
    return (
        finding.name == DtypeProbe.rule.name and finding.file is not None and not is_users_file(finding.file)
    )
