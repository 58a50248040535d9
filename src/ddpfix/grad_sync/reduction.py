"""Averages one model's gradients: in buckets while backward runs, and whatever is left when it ends."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..comm import collectives
from ..comm.channel import END_OF_BACKWARD, Channel
from ..reporting import debug
from ..reporting.wording import listed
from ..torch_private.reducer import CommHook, StreamKey, current_stream_key, gradient_hook_count, stream_with
from ..utils.devices import is_capturing
from .buckets import Buckets, make_buckets
from .keywords import SyncSettings
from .param_table import ParamTable
from .ready_tracker import ReadyPredictor, ReadyTracker
from .schedule import FIRST_STEPS, is_check_step
from .status import GradKind

_POWER_SGD_CACHES = ("error_dict", "p_memory_dict", "q_memory_dict")  # by the index of a bucket
_AFTER_ALL_OTHERS = 2.0  # positions in the order of readiness are fractions of at most 1


class _Routes(NamedTuple):
    """How each gradient is sent, as indices of parameters. All ranks derive the same from `kinds`."""

    kinds: bytes  # each parameter's highest `GradKind` on any rank
    dense: frozenset[int]
    unbucketed: list[int]  # dense, but late or in no bucket, so they get an all-reduce of their own
    sparse: list[int]
    unused: list[int]  # in a bucket, though no rank has a gradient


class Reduction:
    """One model's buckets, and the gradients that go around them.

    It knows what to send. `GroupState` says when, since only it sees all models of the group: see
    [Note: Order of collectives]. There are no buckets until the end of the first step has shown which
    parameters get gradients, and in which order.
    """

    def __init__(
        self,
        group: Callable[[], dist.ProcessGroup],
        settings: SyncSettings,
        on_ready: Callable[[], None],
        label: Callable[[], str],
    ) -> None:
        """`label()` names the model and the step in the debug log."""
        self._group, self._settings, self._label = group, settings, label
        self.ready = ReadyTracker(on_ready)
        self.is_stale = False  # the buckets cannot be used again, though some may be in flight
        self.can_overlap = True  # whether buckets may be launched while backward runs
        self._buckets: Buckets | None = None
        self._captured: list[Buckets] = []
        self._routes: _Routes | None = None  # the last step's, which the next one usually shares
        self._recently_used: set[int] = set()  # since the last check step
        self._has_had_buckets = False
        self._predictor = ReadyPredictor()
        self._parameters: Sequence[torch.Tensor] = ()
        self._names: Sequence[str] = ()
        self._sparse_parameters: Sequence[int] = ()
        self._sparse_tables: Sequence[int] = ()  # dense weights that are expected to get sparse gradients

    def track(self, params: ParamTable) -> None:
        """Start over with these parameters."""
        self._parameters, self._names = params.parameters, params.names
        self._sparse_parameters, self._sparse_tables = params.sparse, params.sparse_tables
        self._predictor = ReadyPredictor()
        self.ready.track(params.parameters)
        self._invalidate()

    def set_comm_hook(self, hook: CommHook | None) -> None:
        self._settings.comm_hook = hook
        self._invalidate()

    def disable_overlap(self) -> None:
        """For a model whose backward has collectives of its own, which buckets must not get between."""
        self.can_overlap = False

    def _invalidate(self) -> None:
        # Other ranks may have launched buckets of this layout, so it is kept until the ranks have agreed.
        self.is_stale = self._buckets is not None

    def drop_buckets(self) -> None:
        self._buckets, self.is_stale, self._routes = None, False, None

    @property
    def is_in_flight(self) -> bool:
        return self._buckets is not None and self._buckets.launched > 0

    @property
    def has_early_left(self) -> bool:
        return self._buckets is not None and self._buckets.has_early_left

    @property
    def holds_only_copy(self) -> bool:
        """Whether some of this pass's gradients exist only in buckets that are in flight."""
        return not self.is_stale and self._buckets is not None and bool(self._buckets.consumed)

    # While backward runs

    def pre_backward(self) -> None:
        """Only for a pass that will end with an exchange."""
        if self._buckets is not None and self._buckets.has_early_left and not self.is_stale:
            self._predictor.predict_skipped(self._parameters, self._buckets.planned)

    def mark_ready(self, parameter: torch.Tensor) -> None:
        """Log a gradient that became ready before the hooks were set."""
        self.ready.log.extend(index for index, each in enumerate(self._parameters) if each is parameter)

    def launch_ready_buckets(self) -> None:
        """Launch early buckets up to the first that lacks a gradient, and arrange to be called again."""
        log, buckets = self.ready.log, self._buckets
        # The newest gradient is not final if a hook of the user's comes after ours.
        settled = len(log) - (bool(log) and gradient_hook_count(self._parameters[log[-1]]) > 1)
        while buckets is not None and buckets.has_early_left:
            contents = buckets.contents[buckets.launched]
            if missing := self._predictor.missing_from(contents, log, settled):
                self.ready.notify_at(settled + missing)
                return
            with _ordered_with(self.ready.streams, self._parameters[0]):
                buckets.launch_next()
            self._predictor.record_launch()
        self.ready.notify_at(None)

    # When backward has ended

    def launch_early_buckets(self, *, as_zeros: bool = False) -> None:
        """Launch all the early buckets that are left, ready or not."""
        if self._buckets is not None and as_zeros:
            self._buckets.launch_early_as_zeros()
        elif self._buckets is not None:
            self._buckets.launch_early()

    def learn_from_pass(self) -> None:
        self._predictor.learn(self.ready.log, len(self._parameters))

    def gradient_kinds(self) -> bytes:
        """This rank's `GradKind` for each parameter."""
        absent, sparse, dense = GradKind.ABSENT.value, GradKind.SPARSE.value, GradKind.DENSE.value
        kinds = bytearray(
            [
                absent if (gradient := each.grad) is None else sparse if gradient.is_sparse else dense
                for each in self._parameters
            ]
        )
        for index in self._sparse_parameters:  # they fit in no bucket, whatever their gradient's layout is
            kinds[index] = min(kinds[index], sparse)
        if self._buckets is not None and not self.is_stale:
            for index in self._buckets.consumed:
                kinds[index] = GradKind.DENSE
            for index in self._predictor.late(self._buckets.contents, self.ready.log):
                kinds[index] = GradKind.LATE
        return bytes(kinds)

    def buckets_with_all(self, kinds: bytes) -> Buckets | None:
        """The buckets, if no gradient has to be taken out before they are filled."""
        routes = self._route(kinds)
        return None if routes.unbucketed or routes.sparse else self._buckets

    def average(self, kinds: bytes, channel: Channel, step: int) -> None:
        """Leave the mean over ranks in each `.grad`, and None where no rank has one. All ranks call it."""
        routes = self._route(kinds)
        if self._buckets is None and routes.dense:
            self._rebuild_buckets(routes.dense, channel)
            routes = self._route(kinds)
        parameters = self._parameters
        # These are taken out first, since the buckets are about to overwrite `.grad`.
        unbucketed = [_take_dense(parameters[index]) for index in routes.unbucketed]
        sparse = [_take_coalesced(parameters[index]) for index in routes.sparse]
        if self._buckets is not None:
            self._buckets.finish(unwanted={*routes.unused, *routes.unbucketed, *routes.sparse})
            if is_capturing():
                self._captured.append(self._buckets)
        if unbucketed:
            self._average_unbucketed(routes.unbucketed, unbucketed)
        for index in routes.unused:
            parameters[index].grad = None
        if sparse:
            self._average_sparse(routes.sparse, sparse, channel)
        self._revise_buckets(routes, channel, step)

    def take_captured(self) -> list[Buckets]:
        """The buckets that a CUDA graph has recorded. They have to outlive any change of the layout."""
        captured, self._captured = self._captured, []
        return captured

    def post_backward(self, *, keep_newest: bool) -> None:
        """After every pass, also one that raised. `keep_newest`: that gradient belongs to the next pass."""
        self.ready.clear(keep_newest=keep_newest)
        self._predictor.begin()
        if self.is_in_flight:  # the pass raised
            self._invalidate()

    def _route(self, kinds: bytes) -> _Routes:
        if self._routes is None or self._routes.kinds != kinds:
            planned = self._buckets.planned if self._buckets else frozenset()
            absent, sparse, late = GradKind.ABSENT, GradKind.SPARSE, GradKind.LATE
            dense = frozenset(index for index, kind in enumerate(kinds) if kind > sparse)
            self._routes = _Routes(
                kinds,
                dense,
                unbucketed=sorted(index for index in dense if kinds[index] == late or index not in planned),
                sparse=[index for index, kind in enumerate(kinds) if kind == sparse],
                unused=[index for index in planned if kinds[index] == absent],
            )
            self._recently_used |= dense
        return self._routes

    def _average_unbucketed(self, indices: list[int], gradients: list[torch.Tensor]) -> None:
        what = f"{self._label()}, {self._listed(indices)} outside the buckets" if debug.is_on else ""
        collectives.average(gradients, self._group(), what)
        for index, gradient in zip(indices, gradients, strict=True):
            parameter = self._parameters[index]
            # With views, the bucket took the part that was ready in time, and `gradient` is only the rest.
            in_bucket = parameter.grad if self._settings.as_views else None
            parameter.grad = gradient if in_bucket is None else in_bucket.add_(gradient)

    def _average_sparse(
        self, indices: list[int], gradients: list[torch.Tensor | None], channel: Channel
    ) -> None:
        own_sizes = [collectives.SparseSize.of(gradient) for gradient in gradients]
        sizes = channel.all_gather(own_sizes, "the sizes of sparse gradients", END_OF_BACKWARD)
        for position, (index, gradient) in enumerate(zip(indices, gradients, strict=True)):
            parameter, by_rank = self._parameters[index], [each[position] for each in sizes]
            what = f"{self._label()}, the sparse gradient of {self._names[index]}" if debug.is_on else ""
            parameter.grad = collectives.average_sparse(parameter, gradient, by_rank, self._group(), what)

    def _revise_buckets(self, routes: _Routes, channel: Channel, step: int) -> None:
        """Add the parameters that had no bucket. On check steps, drop those that are no longer used."""
        planned = self._buckets.planned if self._buckets else frozenset()
        wanted = planned.union(routes.unbucketed) if routes.unbucketed else planned
        if step >= FIRST_STEPS and is_check_step(step):
            if self._settings.comm_hook is None and step > FIRST_STEPS:
                wanted &= self._recently_used  # all-reducing zeros for the others would waste bandwidth
            self._recently_used = set(routes.dense)
        if wanted != planned:
            self._rebuild_buckets(wanted, channel)

    def _rebuild_buckets(self, wanted: frozenset[int], channel: Channel) -> None:
        """Lay out buckets in the order in which gradients become ready on the rank where they come latest."""
        hook = self._settings.comm_hook
        # A comm hook may keep state for each bucket, so its first layout has all that may ever need a place.
        sparse = {
            *self._sparse_parameters,
            *self._sparse_tables,
            *(self._routes.sparse if self._routes else ()),
        }
        trainable = [index for index, each in enumerate(self._parameters) if hook and each.requires_grad]
        own = self.ready.log, [index for index in trainable if index not in sparse]
        latest: dict[int, float] = {}
        for log, reserved in channel.all_gather(own, "the order of gradients", END_OF_BACKWARD):
            wanted = wanted.union(reserved)
            for index, fraction in _fractions(log).items():
                latest[index] = max(fraction, latest.get(index, 0))
        # A parameter that no rank used in this pass keeps its place.
        position = _fractions(self._buckets.order if self._buckets else []) | latest
        self.drop_buckets()
        if wanted:
            order = sorted(wanted, key=lambda index: (position.get(index, _AFTER_ALL_OTHERS), -index))
            self._buckets = make_buckets(self._parameters, order, self._group(), self._settings, self._label)
        if debug.is_on:
            self._log_layout()
        if hook and self._has_had_buckets:
            for cache in _POWER_SGD_CACHES:
                getattr(hook.state, cache, {}).clear()
        self._has_had_buckets = True

    def _log_layout(self) -> None:
        if self._buckets is None:
            debug.log(f"layout: {self._label()}, no buckets")
            return
        for bucket, indices in enumerate(self._buckets.contents):
            debug.log(f"layout: {self._label()}, {self._buckets.describe(bucket)}: {self._listed(indices)}")

    def _listed(self, indices: Sequence[int]) -> str:
        return listed(self._names[index] for index in indices)


@contextlib.contextmanager
def _ordered_with(streams: Collection[StreamKey], parameter: torch.Tensor) -> Iterator[None]:
    """For a bucket's copy. Autograd makes no stream wait for those of other gradients until backward ends.

    They wait for the copy in turn, since a gradient that it frees may be allocated again on its own stream.
    """
    others = []
    if streams and parameter.is_cuda:
        own = current_stream_key(parameter.get_device())
        others = [(stream_with(own), stream_with(key)) for key in streams if key != own]
    for current, other in others:
        current.wait_stream(other)
    yield
    for current, other in others:
        other.wait_stream(current)


def _fractions(order: Sequence[int]) -> dict[int, float]:
    """How far through `order` each index last comes, so that orders of different lengths can be compared."""
    return {index: (position + 1) / len(order) for position, index in enumerate(order)}


def _take(parameter: torch.Tensor) -> torch.Tensor | None:
    gradient, parameter.grad = parameter.grad, None
    return None if gradient is None else gradient.detach()


def _take_coalesced(parameter: torch.Tensor) -> torch.Tensor | None:
    gradient = _take(parameter)
    return gradient.coalesce() if gradient is not None and gradient.is_sparse else gradient


def _take_dense(parameter: torch.Tensor) -> torch.Tensor:
    gradient = _take(parameter)
    if gradient is None:
        return torch.zeros_like(parameter)
    # A copy, since the gradient may be a view of a bucket that is about to be filled.
    return gradient.to_dense() if gradient.is_sparse else gradient.clone()
