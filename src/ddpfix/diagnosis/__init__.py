"""Finds a model's multi-GPU faults in one process, with no GPU, and leaves no trace."""

from typing import Any

from torch import nn

from ..options import Options, check_module
from ..patches.patcher import Patcher
from ..reporting import Layout, Report, Reporter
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
        reporter.note(_ONE_PROCESS)
    return reporter.report()
