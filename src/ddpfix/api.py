"""`prepare`, `report` and `restore`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from . import options as checks
from .diagnosis import examine
from .engines.placement import is_one_rank
from .grad_sync.keywords import check_ddp_kwargs
from .options import Options
from .reporting import Report, Reporter
from .rules import SKIPPABLE
from .session import Session
from .wrapping import handler_of, inside_wrappers

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    *,
    example: Any = None,
    strategy: str = "auto",
    device_ids: Sequence[int | str | torch.device] | None = None,
    split: Mapping[str, int | None] | None = None,
    gather: Mapping[str, int | str] | None = None,
    skip: Iterable[str] = (),
    strict: bool = False,
    sync_batch_norm: bool = False,
    **ddp_kwargs: Any,
) -> Model:
    """Make `model` train to the same weights on several GPUs as on one, and return the same object.

    Args:
        example: a batch, or a function from the model to a loss. It gives the findings up front.
        strategy: "auto", "ddp", "dp", or "none" for the patches alone.
        device_ids: the GPUs to use. The model moves to the first at once.
        split: for DataParallel, the batch dimension of each named argument, or None to copy it.
        gather: for DataParallel, how to join each named result: a dimension, "sum", "mean" or "first".
        skip: the names of patches and safeguards to leave out.
        strict: raise on what would be a warning.
        sync_batch_norm: give batch norm the statistics of the whole batch, across ranks or replicas.
        ddp_kwargs: keywords for DistributedDataParallel.
    """
    checks.check_module(model, "prepare")
    check_ddp_kwargs(ddp_kwargs)
    inner, ddp = inside_wrappers(model)
    options = Options(
        strategy=checks.checked_strategy(strategy),
        device_ids=checks.checked_device_ids(device_ids, strategy),
        split=checks.checked_split(split, inner),
        gather=checks.checked_gather(gather),
        skip=checks.checked_skip(skip, SKIPPABLE),
        strict=bool(strict),
        sync_batch_norm=bool(sync_batch_norm),
        ddp_kwargs=ddp_kwargs,
    )
    if (session := handler_of(inner)) is not None:
        if options not in (session.options, Options()):
            raise ValueError(
                "ddpfix.prepare: this model is already prepared, with other arguments. "
                "Call ddpfix.restore(model) first."
            )
        session.set_original(None)
        return model

    session = Session(inner, options)
    if example is not None:
        _add_findings_of_example(examine(inner, example, options), session.reporter)
    parts = [handler for module in inner.modules() if (handler := handler_of(module)) is not None]
    session.open(inner, ddp=ddp)
    for part in parts:  # one engine for the whole
        part.close()
    session.reporter.announce()
    return model


def report(model: nn.Module) -> Report:
    """What was patched and chosen for a prepared model, and what was seen since."""
    checks.check_module(model, "report")
    for module in model.modules():
        if (session := handler_of(module)) is not None:
            return session.reporter.report()
    raise ValueError("ddpfix.report: this model is not prepared. Call ddpfix.prepare or ddpfix.diagnose.")


def restore(model: Model) -> Model:
    """Undo `prepare`. The weights keep their values and their device."""
    checks.check_module(model, "restore")
    for module in model.modules():
        if (session := handler_of(module)) is not None:
            session.close()
    return model


def _add_findings_of_example(found: Report, reporter: Reporter) -> None:
    """Add what an example showed. A warning about splitting applies only where a call could be split."""
    reporter.ddp_kwargs, reporter.ddp_evidence = found.ddp_kwargs, found.ddp_evidence
    for finding in found.findings:
        if finding.patched or (torch.cuda.device_count() > 1 and not is_one_rank()):
            reporter.add(finding)
