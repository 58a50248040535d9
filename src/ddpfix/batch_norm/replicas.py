"""Batch norm across the replicas of one call.

Their threads wait for each other in forward, and the last to arrive combines their moments with ordinary
copies between GPUs. The replicas then share one autograd graph, so nothing waits in backward.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..reporting import Reporter, calling_line
from ..stack import CallStack
from ..torch_private.frames import running_checkpoints, running_function_nodes
from ..torch_private.modules import STATISTICS, STATISTICS_LAYER, buffers_of
from .functional import WholeBatch, combined, moments, values_per_channel
from .mode import BatchNormMode, running_layer
from .rules import UNSYNCED_BATCH_NORM

Result = TypeVar("Result")
_RECORDED = "_ddpfix_whole_moments"


class _Share(NamedTuple):
    """What one replica brings to a layer."""

    where: str
    moments: Tensor
    values: int  # for each channel
    stream: Any  # the one that its thread uses, or None on the CPU


class ReplicaBarrier:
    """Where the replicas of one call wait for each other. Each has to enter `synced` once, in its own thread.

    Nobody waits for a replica that has left: the others get its error, or one that names the layer.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._changed = threading.Condition()
        self._waiting: dict[int, _Share] = {}
        self._results: dict[int, WholeBatch] = {}
        self._finished: set[int] = set()
        self._error: BaseException | None = None

    @contextlib.contextmanager
    def synced(self, index: int, root: nn.Module) -> Iterator[None]:
        """For the whole forward of replica `index`."""
        try:
            with BatchNormMode(_ReplicaPart(functools.partial(self._exchange, index), root)):
                yield
        except BaseException as error:
            self._leave(index, error)
            raise
        self._leave(index, None)

    def run(self, index: int, job: Callable[[], Result]) -> Result:
        """For a job that may fail before it enters `synced`."""
        try:
            return job()
        finally:
            self._leave(index, None)

    def _leave(self, index: int, error: BaseException | None) -> None:
        with self._changed:
            self._finished.add(index)
            # The error's traceback leads here, so it is kept only while another replica may need it.
            self._error = self._error or error if len(self._finished) < self._size else None
            self._changed.notify_all()

    def _exchange(self, index: int, share: _Share) -> WholeBatch:
        with self._changed:
            self._waiting[index] = share
            if len(self._waiting) == self._size:
                try:
                    shares = [self._waiting.pop(each) for each in range(self._size)]
                    self._results = dict(enumerate(_combined_for_each(shares)))
                except BaseException as error:
                    self._error = error
                self._changed.notify_all()
            self._changed.wait_for(lambda: index in self._results or self._finished or self._error)
            if index in self._results:
                return self._results.pop(index)
            self._waiting.pop(index, None)
            raise self._error or _parted(index, share.where, min(self._finished), "has returned without it")


def _combined_for_each(shares: Sequence[_Share]) -> list[WholeBatch]:
    first, counts = shares[0], [share.values for share in shares]
    for index, share in enumerate(shares):
        if share.where != first.where:
            raise _parted(0, first.where, index, f"is at {share.where}")
    with contextlib.ExitStack() as stack:
        for share in shares:  # a copy waits for this thread's streams, so they have to be the replicas'
            if share.stream is not None:
                stack.enter_context(torch.cuda.stream(share.stream))
        # A checkpoint in this thread must not count on recomputing what belongs to all replicas.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        whole = combined(torch.stack([share.moments.to(first.moments.device) for share in shares]), counts)
        return [WholeBatch(whole.to(share.moments.device), sum(counts)) for share in shares]


def _parted(index: int, where: str, other: int, position: str) -> RuntimeError:
    return RuntimeError(
        f"ddpfix: replica {index} is at {where}, but replica {other} {position}. With sync_batch_norm=True, "
        "every replica has to call the same batch norm layers in the same order: call a layer on an empty "
        "batch in place of skipping it"
    )


class _ReplicaPart:
    """One replica in forward. It records for each running checkpoint what its recomputation will need."""

    def __init__(self, exchange: Callable[[_Share], WholeBatch], root: nn.Module) -> None:
        self._exchange, self._root = exchange, root

    @functools.cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self._root.named_modules()}

    def whole_moments(self, values: Tensor, mode: BatchNormMode, stack: CallStack) -> WholeBatch:
        where = running_layer(stack, self._paths.get)
        if any(any(node.needs_input_grad) for node in running_function_nodes(stack)):
            raise RuntimeError(
                f"ddpfix: {where} is inside a reentrant checkpoint or another autograd.Function, whose "
                "backward cannot reach the other replicas. Pass use_reentrant=False, or launch with torchrun"
            )
        stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
        whole = self._exchange(_Share(where, moments(values), values_per_channel(values), stream))
        for checkpoint in running_checkpoints(stack):
            if not hasattr(checkpoint, _RECORDED):
                recorded: list[WholeBatch] = []
                setattr(checkpoint, _RECORDED, recorded)
                checkpoint.recompute_fn = functools.partial(_recompute, checkpoint.recompute_fn, recorded)
            detached = whole.moments.detach().requires_grad_(whole.moments.requires_grad)
            getattr(checkpoint, _RECORDED).append(whole._replace(moments=detached))
        return whole


class _RecomputedPart:
    """One replica in a checkpoint's recomputation, which gets the moments that forward got."""

    def __init__(self, recorded: Sequence[WholeBatch]) -> None:
        self._recorded = iter(recorded)

    def whole_moments(self, values: Tensor, mode: BatchNormMode, stack: CallStack) -> WholeBatch:
        moments(values)  # the checkpoint expects the tensors that this saves
        return next(self._recorded)


def _recompute(function: Callable[..., Any], recorded: Sequence[WholeBatch], *args: Any) -> Any:
    with BatchNormMode(_RecomputedPart(recorded)):
        return function(*args)


class UnreachablePart:
    """A replica that cannot count on the others to run at the same time. It warns, and uses its own chunk."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def whole_moments(self, values: Tensor, mode: BatchNormMode, stack: CallStack) -> WholeBatch:
        problem = "The script replicates the model in a way that may not run all replicas at once."
        fix = "prepare the outermost module, and leave out the script's own DataParallel"
        action = "each replica normalises its own chunk."
        self._reporter.add(
            UNSYNCED_BATCH_NORM.finding("", calling_line(), problem=problem, action=action, fix=fix)
        )
        return WholeBatch(moments(values), values_per_channel(values))


@contextlib.contextmanager
def statistics_undone_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """The first replica updates the model's own running statistics, and a failed split call runs again."""
    layers = (each for each in modules if isinstance(each, STATISTICS_LAYER) and each.training)
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)  # one kernel copies each, on every call
    for buffer in (buffers_of(layer).get(name) for layer in layers for name in STATISTICS):
        if buffer is not None:
            groups[buffer.device, buffer.dtype, buffer.shape].append(buffer)
    saved = [torch.stack(group) for group in groups.values()]
    try:
        yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # after a kernel's assert, the first error has the line
            for buffer, value in zip(chain(*groups.values()), chain(*saved), strict=True):
                buffer.data.copy_(value)
        raise
