"""What an engine is, and what it is given."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..batch_norm.ranks import RankBatchNorm
from ..batch_norm.small_batches import SmallBatchWatcher
from ..integrations import INTEGRATIONS
from ..options import Options
from ..patches.patcher import Patcher
from ..reporting import Layout, Reporter
from ..stack import CallStack
from ..torch_private.modules import CALL
from ..unsupported import Unsupported
from ..utils.trees import tensors_in
from ..wrapping import call_plain

_FORWARD = ("forward", "__call__", CALL)


@dataclass
class Call:
    """One call of a prepared model's `forward`, or of another of its methods that computes.

    It lives only until that call returns. An engine that moves the inputs assigns `args` and `kwargs`.
    """

    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: CallStack
    is_compiled: bool  # the call is inside a function that torch.compile runs
    outer: "Call | None"  # the call of the same model, in this thread, that made this one
    devices: Sequence[torch.device] = ()  # the GPUs that it may use, once an engine has chosen them

    @property
    def is_forward(self) -> bool:
        """False for the model's other methods, which a stock wrapper would not see."""
        return self.method in _FORWARD

    @property
    def is_batched(self) -> bool:
        """False for a method that gets no tensor, such as `sample(n)`. Its calls to forward get an engine."""
        return self.is_forward or any(True for _ in tensors_in((self.args, self.kwargs)))

    def run_plain(self) -> Any:
        """Run the method as the user wrote it."""
        return call_plain(self.model, self.method, self.args, self.kwargs)


class EngineContext:
    """What the engines of one model share."""

    def __init__(self, options: Options, reporter: Reporter) -> None:
        self.options, self.reporter = options, reporter
        self.patcher = Patcher(reporter, options.skip)
        self.observers = [found for each in INTEGRATIONS if (found := each.observer(reporter, options.skip))]
        # The session alone writes these two.
        self.unsupported: Unsupported | None = None
        self.has_had_call = False
        self.batch_norm: RankBatchNorm | None = None  # set by the DDP engine, under `sync_batch_norm=True`
        self.small_batches = SmallBatchWatcher(reporter, options.skip)

    @contextlib.contextmanager
    def observing(self, call: Call) -> Iterator[None]:
        """Let the integrations watch a forward whose loss a framework will scale."""
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.around_forward(call.kwargs, call.caller))
            yield


class Engine(ABC):
    """One way to run the calls of one model. It must not keep the model alive.

    The session calls `accepts` outside `torch.compile`, and `run` inside it, so that the user's forward is
    compiled. `run` therefore keeps its own work in functions that are marked `@uncompiled`.
    """

    def setup(self, model: nn.Module, *, is_copy: bool) -> None:  # noqa: B027
        """At `prepare`. A deep copy may exist on one rank only, so for one it moves and sends nothing."""

    @abstractmethod
    def accepts(self, call: Call) -> bool:
        """Whether this engine runs the call. The first in the session's list that accepts gets it."""

    @abstractmethod
    def run(self, call: Call) -> Any:
        """The call's result."""

    def covers_inner_calls(self, call: Call) -> bool:
        """Whether the calls that `call` makes to the model run as they are, with no engine of their own."""
        return True

    def is_multi_device(self) -> bool:
        """Whether calls may involve other devices, so that `torch.compile` must not trace past ddpfix."""
        return False

    def describe(self) -> Layout | None:
        """For the report's first line. None if this engine is not in use."""
        return None

    def teardown(self) -> None:  # noqa: B027
        """At `restore`, or when the model is freed. It may be called twice, and without `setup`."""
