"""`prepare`, `report` and `restore`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from . import options as checks
from .adapters import leave_later_models, prepare_later_models
from .diagnosis import examine
from .engines.placement import is_one_rank
from .grad_sync.keywords import check_ddp_kwargs
from .integrations.transformers import TrainerLike, is_trainer
from .options import Options
from .reporting import Report, Reporter
from .rules import SKIPPABLE
from .session import Session
from .wrapping import handler_of, inside_wrappers

Model = TypeVar("Model", bound=nn.Module | TrainerLike)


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
        model: a module, or a transformers Trainer, whose model is then prepared.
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
    module = _module_of(model, "prepare")
    check_ddp_kwargs(ddp_kwargs)
    inner = inside_wrappers(module)[0]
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
    _prepare_module(module, options, example)
    if is_trainer(model):
        _session_of(module, "prepare").frameworks.adapt_trainer(model)
        prepare_later_models(model, functools.partial(_prepare_module, options=options, example=None))
    return model


def _prepare_module(model: nn.Module, options: Options, example: Any) -> nn.Module:
    inner, ddp = inside_wrappers(model)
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


def report(model: nn.Module | TrainerLike) -> Report:
    """What was patched and chosen for a prepared model or Trainer, and what was seen since."""
    return _session_of(_module_of(model, "report"), "report").reporter.report()


def restore(model: Model) -> Model:
    """Undo `prepare`, of a model or a Trainer. The weights keep their values and their device."""
    for module in _module_of(model, "restore").modules():
        if (session := handler_of(module)) is not None:
            session.close()
    if is_trainer(model):
        leave_later_models(model)
    return model


def _module_of(model: Any, function: str) -> nn.Module:
    module: nn.Module = model.model if is_trainer(model) else model
    checks.check_module(module, function)
    return module


def _session_of(model: nn.Module, function: str) -> Session:
    for module in model.modules():
        if (session := handler_of(module)) is not None:
            return cast(Session, session)
    raise ValueError(
        f"ddpfix.{function}: this model is not prepared. Call ddpfix.prepare or ddpfix.diagnose."
    )


def _add_findings_of_example(found: Report, reporter: Reporter) -> None:
    """Add what an example showed. A warning about splitting applies only where a call could be split."""
    reporter.ddp_kwargs, reporter.ddp_evidence = found.ddp_kwargs, found.ddp_evidence
    for finding in found.findings:
        if finding.patched or (torch.cuda.device_count() > 1 and not is_one_rank()):
            reporter.foresee(finding)
