"""torch's own DDP with the chosen keywords, for when supervision is turned off or cannot run."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..comm import collectives, launcher
from ..grad_sync.keywords import keyword_needing_stock
from ..grad_sync.no_sync import may_sync
from ..grad_sync.param_table import ignored_names
from ..grad_sync.rules import SUPERVISION, UNSUPERVISED_DDP
from ..options import Options
from ..reporting import Reporter, debug
from ..torch_private import reducer as private
from ..utils.compiling import uncompiled
from .base import Call, Engine, EngineContext
from .single_device import SingleDeviceEngine


class StockDDPEngine(Engine):
    """Runs calls through a stock wrapper that the script never sees.

    `DDPEngine` makes one when training starts, and still places the model and its inputs. Making one is a
    collective, as DDP's constructor is.
    """

    def __init__(self, model: nn.Module, context: EngineContext, reason: str) -> None:
        keywords = _keywords(context.reporter.ddp_kwargs, context.options.ddp_kwargs)
        warn_unsupervised(context.reporter, reason, f"DistributedDataParallel runs with {keywords}.")
        if debug.is_on:
            debug.log(f"DistributedDataParallel(**{keywords}): its own collectives are not logged")
        self.ddp = DistributedDataParallel(_Shell(model), **keywords)
        self._model = weakref.ref(model)
        self._local = SingleDeviceEngine(context, is_rank=True)

    def is_alive(self) -> bool:
        return launcher.is_alive(self.ddp.process_group)

    def accepts(self, call: Call) -> bool:
        """The wrapper would broadcast buffers in a call under `no_grad`, which may run on one rank only."""
        return torch.is_grad_enabled()

    def run(self, call: Call) -> Any:
        self._copy_flags_from(call.model)
        return self.ddp(partial(self._run_local, call), *call.args, **call.kwargs)

    def _run_local(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        call.args, call.kwargs = args, kwargs  # under `mixed_precision`, the wrapper has cast them
        return self._local.run(call)

    @uncompiled
    def _copy_flags_from(self, model: nn.Module) -> None:
        """`no_sync` and `Join` set these on the model, which they take for the wrapper."""
        # An exchange too many changes nothing, since the average of averaged gradients is the same.
        self.ddp.require_backward_grad_sync = may_sync(self._model) or private.awaits_first_static_step(
            self.ddp
        )
        if private.JOIN_CONFIG in vars(model):
            setattr(self.ddp, private.JOIN_CONFIG, vars(model)[private.JOIN_CONFIG])


class _Shell(nn.Module):
    """What the stock wrapper wraps. It has the model's parameters, but does not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        private.share_tables(self, model)

    def forward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)


def is_shell(module: nn.Module) -> bool:
    return isinstance(module, _Shell)


def reason_for_stock(options: Options) -> str | None:
    """Why there can be no supervision, if there cannot."""
    if SUPERVISION in options.skip:
        return f"skip names {SUPERVISION!r}"
    if missing := private.missing_names():
        return f"this version of torch lacks {missing[0]}, so a newer ddpfix may be needed"
    keyword = keyword_needing_stock(options.ddp_kwargs)
    return keyword and f"prepare was given {keyword}"


def warn_unsupervised(reporter: Reporter, reason: str, action: str) -> None:
    problem = f"Supervision is off: {reason}. {UNSUPERVISED_DDP.why}"
    reporter.add(UNSUPERVISED_DDP.finding(problem=problem, action=action))


def broadcast_weights(model: nn.Module, group: dist.ProcessGroup) -> None:
    """From the first rank. It uses no private name, since the lack of one may be why stock DDP runs."""
    ignored, source = ignored_names(model), dist.get_global_rank(group, 0)
    for name, parameter in sorted(model.named_parameters()):
        if name not in ignored and not nn.parameter.is_lazy(parameter):
            values = parameter.detach().contiguous()
            if debug.is_on:
                collectives.log(f"broadcast from rank {source}", name, values, group)
            dist.broadcast(values, source, group=group)
            parameter.data.copy_(values)


def _keywords(advised: Mapping[str, Any] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keywords win. `static_graph` is never chosen for them: it can be wrong in silence."""
    chosen = (
        {"find_unused_parameters": True} if advised is None or "static_graph" in advised else dict(advised)
    )
    if given.get("static_graph"):
        chosen.pop("find_unused_parameters", None)
    return {**chosen, **{name: value for name, value in given.items() if name != "output_device"}}
