"""Plain DDP with the chosen keywords, for when supervision is turned off or cannot run."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..grad_sync.keywords import keyword_needing_stock
from ..grad_sync.param_table import ignored_names
from ..grad_sync.rules import SUPERVISION, UNSUPERVISED_DDP
from ..options import Options
from ..reporting import Reporter
from ..torch_private import reducer as private


def hindrance(options: Options) -> str | None:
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


def broadcast_weights(model: nn.Module, group: Any) -> None:
    """By public means only."""
    ignored = ignored_names(model)
    for name, parameter in sorted(model.named_parameters()):
        if name not in ignored and not nn.parameter.is_lazy(parameter):
            values = parameter.detach().contiguous()
            dist.broadcast(values, dist.get_global_rank(group, 0), group=group)
            parameter.data.copy_(values)


class _Shell(nn.Module):
    """Shares the model's tables, so that DDP sees the model and holds no reference to it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        private.share_tables(self, model)

    def forward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)


def is_shell(module: nn.Module) -> bool:
    return isinstance(module, _Shell)


def stock_keywords(advised: Mapping[str, Any] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keywords win. `static_graph` is never chosen for them: it can be wrong in silence."""
    chosen = (
        {"find_unused_parameters": True} if advised is None or "static_graph" in advised else dict(advised)
    )
    if given.get("static_graph"):
        chosen.pop("find_unused_parameters", None)
    return {**chosen, **{name: value for name, value in given.items() if name != "output_device"}}


class StockDDP:
    def __init__(self, model: nn.Module, keywords: Mapping[str, Any], may_sync: Callable[[], bool]) -> None:
        self.ddp = DistributedDataParallel(_Shell(model), **keywords)
        self._may_sync = may_sync

    def follow(self, model: nn.Module) -> None:
        """Others set these on the model, which they take for the wrapper."""
        self.ddp.require_backward_grad_sync = self._may_sync()
        if private.JOIN_CONFIG in vars(model):
            setattr(self.ddp, private.JOIN_CONFIG, vars(model)[private.JOIN_CONFIG])
