"""One layout of gradients in buckets. The caller says when each is launched."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
import torch.distributed as dist

from ..comm import collectives
from ..reporting import debug
from ..torch_private.reducer import Reducer, bucket_layout, copy_each
from .backward import run_in_backward
from .keywords import SyncSettings

_MAX_JOINED_BYTES = 1 << 20  # for a larger bucket, two more copies cost more than an all-reduce of its own


def make_buckets(
    parameters: Sequence[torch.Tensor],
    order: Sequence[int],
    group: dist.ProcessGroup,
    settings: SyncSettings,
    label: Callable[[], str],
) -> "Buckets":
    """Not a collective, but all ranks must give the same `order`: indices of parameters, earliest first."""
    layout = sorted(bucket_layout([parameters[index] for index in order], settings.bucket_bytes), key=max)
    contents = [[order[position] for position in positions] for positions in layout]
    # A comm hook reads each parameter's shape, and only a reducer that holds the parameters makes views.
    kind = _ParameterBuckets if settings.comm_hook is not None or settings.as_views else _FlatBuckets
    return kind(parameters, contents, group, settings, label)


def average_last_together(layouts: Iterable["Buckets"], group: dist.ProcessGroup) -> None:
    """Before `finish`: one all-reduce for the small last buckets of several models."""
    small = [each for each in layouts if isinstance(each, _FlatBuckets) and each.has_small_last]
    if len(small) > 1:
        last = [each.take_last() for each in small]
        collectives.average(last, group, f"the last buckets of {len(last)} models")


class Buckets(ABC):
    """Buckets that are launched in order, each once in a step.

    All but the last are early buckets, which may be launched while backward runs. Only `finish` launches the
    last, once the ranks have agreed on what follows. See [Note: Order of collectives].
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], contents: list[list[int]], label: Callable[[], str]
    ) -> None:
        self.contents = contents  # for each bucket, the indices of its parameters
        self.order = [index for bucket in contents for index in bucket]
        self.planned = frozenset(self.order)
        self.launched = 0  # how many, in this step
        self.consumed: set[int] = set()  # with views: parameters whose gradient is now in a bucket only
        self._parameters = [[parameters[index] for index in bucket] for bucket in contents]
        self._label = label

    @property
    def has_early_left(self) -> bool:
        return self.launched < len(self.contents) - 1

    def describe(self, bucket: int) -> str:
        """For the debug log."""
        parameters = self._parameters[bucket]
        return (
            f"bucket {bucket + 1} of {len(self.contents)} ({sum(each.numel() for each in parameters)} "
            f"{parameters[0].dtype} values on {parameters[0].device})"
        )

    def launch_next(self) -> None:
        if debug.is_on:
            wait = "" if self.has_early_left else ", then wait for all buckets"
            debug.log(f"all-reduce: {self._label()}, {self.describe(self.launched)}{wait}")
        with torch.no_grad():
            self._launch(self.launched)
        self.launched += 1

    def launch_early(self) -> None:
        """Launch every early bucket that is left, with the gradients that exist now."""
        while self.has_early_left:
            self.launch_next()

    def launch_early_as_zeros(self) -> None:
        """Only to match the all-reduces of other ranks. These buckets cannot be used afterwards."""
        if debug.is_on:
            for bucket in range(self.launched, len(self.contents) - 1):
                debug.log(f"all-reduce: {self._label()}, zeros in place of {self.describe(bucket)}")
        self._all_reduce_zeros(slice(self.launched, -1))

    def finish(self, unwanted: Collection[int]) -> None:
        """Launch the rest, wait, and write each average to `.grad`. It may skip those in `unwanted`."""
        self.launch_early()
        if self.launched < len(self.contents):
            self._launch_last()
        self.launched, self.consumed = 0, set()
        self._write_back(unwanted)

    def _launch_last(self) -> None:
        self.launch_next()

    @abstractmethod
    def _launch(self, bucket: int) -> None:
        """Start the all-reduce of this bucket's gradients, with zeros for those that are None."""

    @abstractmethod
    def _all_reduce_zeros(self, buckets: slice) -> None:
        """And wait for them."""

    @abstractmethod
    def _write_back(self, unwanted: Collection[int]) -> None:
        """After all buckets have been launched."""


class _ParameterBuckets(Buckets):
    """torch's reducer holds the parameters and writes their gradients, as in stock DDP."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        contents: list[list[int]],
        group: dist.ProcessGroup,
        settings: SyncSettings,
        label: Callable[[], str],
    ) -> None:
        super().__init__(parameters, contents, label)
        self._as_views = settings.as_views
        positions = iter(range(len(self.order)))
        self._positions = [[next(positions) for _ in bucket] for bucket in contents]  # the reducer's indices
        held = [parameters[index] for index in self.order]
        _densify(held)
        # The reducer refuses a frozen parameter, but one that is frozen only here needs its place too.
        frozen = [parameter for parameter in held if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad = True
            self._reducer = Reducer(
                held, self._positions, group, as_views=settings.as_views, comm_hook=settings.comm_hook
            )
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
        self._detach_views()

    def _launch(self, bucket: int) -> None:
        if not bucket:
            self._reducer.begin()
        _densify(self._parameters[bucket])
        deque(map(self._reducer.mark_ready, self._positions[bucket]), maxlen=0)
        if self._as_views and self.has_early_left:  # a late gradient must not be added to a bucket in flight
            for index, parameter in zip(self.contents[bucket], self._parameters[bucket], strict=True):
                if parameter.grad is not None:
                    self.consumed.add(index)
                    parameter.grad = None

    def _launch_last(self) -> None:
        # The reducer waits when the running backward pass ends, so give it a pass that ends at once.
        run_in_backward(lambda _: self.launch_next())

    def _all_reduce_zeros(self, buckets: slice) -> None:
        self._reducer.all_reduce_zeros(buckets)

    def _write_back(self, unwanted: Collection[int]) -> None:
        self._detach_views()

    def _detach_views(self) -> None:
        """A cast sets `grad.data`. On the reducer's own view, that would cut it off from its bucket."""
        for parameters in self._parameters if self._as_views else ():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.detach()


class _FlatBuckets(Buckets):
    """One flat tensor for each bucket, which is all-reduced directly.

    Gradients are copied in and out in batches. They stay the tensors that autograd made.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        contents: list[list[int]],
        group: dist.ProcessGroup,
        settings: SyncSettings,
        label: Callable[[], str],
    ) -> None:
        super().__init__(parameters, contents, label)
        self._group = group
        with torch.inference_mode(False):
            self._flat = list(map(_flat_tensor, self._parameters))
            self._views = list(map(_views_of, self._flat, self._parameters))
        self._works: dict[int, dist.Work] = {}  # by bucket
        self.has_small_last = self._flat[-1].nbytes <= _MAX_JOINED_BYTES

    def take_last(self) -> torch.Tensor:
        """The last bucket, filled. It counts as launched, and the caller has to average it in place."""
        self.launch_early()
        self.launched += 1
        return self._fill(-1)

    def _launch(self, bucket: int) -> None:
        # Divided first, since a sum in half precision may overflow.
        self._works[bucket] = self._group.allreduce([self._fill(bucket).div_(self._group.size())])

    def _fill(self, bucket: int) -> torch.Tensor:
        parameters, views = self._parameters[bucket], self._views[bucket]
        try:
            copy_each(views, [parameter.grad for parameter in parameters])
        except (TypeError, RuntimeError):
            # A gradient is None or sparse. Looking first would slow every step.
            _densify(parameters)
            self._flat[bucket].zero_()
            gradients, views = _with_gradients(parameters, views)
            copy_each(views, gradients)
        return self._flat[bucket]

    def _all_reduce_zeros(self, buckets: slice) -> None:
        for flat in self._flat[buckets]:
            self._group.allreduce([torch.zeros_like(flat)]).wait()

    def _write_back(self, unwanted: Collection[int]) -> None:
        for bucket, indices in enumerate(self.contents):
            if bucket in self._works:
                self._works.pop(bucket).wait()  # on a GPU the current stream waits, and the host goes on
            parameters, views = self._parameters[bucket], self._views[bucket]
            try:
                copy_each([parameter.grad for parameter in parameters], views)
            except TypeError:  # a gradient is None on this rank
                for index, parameter in zip(indices, parameters, strict=True):
                    if parameter.grad is None and index not in unwanted:
                        parameter.grad = torch.empty_like(parameter)
                copy_each(*_with_gradients(parameters, views))


def _with_gradients(
    parameters: list[torch.Tensor], views: list[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The gradients that exist, and their views of the bucket."""
    pairs = [(each.grad, view) for each, view in zip(parameters, views, strict=True) if each.grad is not None]
    return [gradient for gradient, _ in pairs], [view for _, view in pairs]


def _flat_tensor(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    first, size = parameters[0], sum(parameter.numel() for parameter in parameters)
    flat = torch.zeros(size, dtype=first.dtype, device=first.device)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat  # backends send real numbers


def _views_of(bucket: torch.Tensor, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each gradient's part of a bucket, laid out like its parameter so that batched copies stay fast."""
    if parameters[0].is_complex():
        bucket = torch.view_as_complex(bucket.view(-1, 2))
    parts = bucket.split([parameter.numel() for parameter in parameters])
    return [
        part.as_strided(parameter.shape, _dense_strides(parameter))
        for part, parameter in zip(parts, parameters, strict=True)
    ]


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def _densify(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
