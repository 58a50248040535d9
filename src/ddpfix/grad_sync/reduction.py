"""Averages one model's gradients: in buckets while backward runs, and whatever is left when it ends."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..comm import collectives
from ..comm.channel import Channel
from ..torch_private.reducer import gradient_hook_count
from .audit import FIRST_STEPS, is_audited
from .buckets import Buckets, make_buckets
from .keywords import Settings
from .ready_tracker import NEVER, Forecast, ReadyTracker

# The state of one gradient. Between ranks, the highest wins.
ABSENT, SPARSE, DENSE, LATE = range(4)
_OCCASION = "the end of backward"
_CACHES_BY_BUCKET = ("error_dict", "p_memory_dict", "q_memory_dict")  # PowerSGD's


class _Routes(NamedTuple):
    """Which way each gradient takes, given the states of all ranks."""

    states: bytes
    dense: frozenset[int]
    aside: list[int]  # late, or in no bucket
    sparse: list[int]
    unused: list[int]  # in a bucket, though no rank has a gradient


class Reduction:
    def __init__(self, group: Any, settings: Settings, on_ready: Callable[[], None]) -> None:
        self._group, self._settings = group, settings
        self.ready = ReadyTracker(on_ready)
        self.buckets: Buckets | None = None
        self.is_spoiled = False  # the buckets cannot be used again, though some may be in flight
        self._routes: _Routes | None = None
        self._recent: set[int] = set()
        self._has_planned = False
        self.listen_to([])

    def listen_to(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._forecast = Forecast()
        self.ready.listen_to(parameters)
        self.spoil()

    def spoil(self) -> None:
        self.is_spoiled = self.buckets is not None

    @property
    def is_in_flight(self) -> bool:
        return self.buckets is not None and self.buckets.sent > 0

    @property
    def has_early_buckets(self) -> bool:
        return self.buckets is not None and self.buckets.can_send_early

    def begin(self) -> None:
        self._forecast.begin()
        if self.buckets is not None and self.has_early_buckets and not self.is_spoiled:
            self._forecast.guess_skipped(self._parameters, self.buckets.planned)

    def end(self) -> None:
        self.ready.clear()
        self._forecast.begin()
        if self.is_in_flight:  # the pass raised
            self.spoil()

    def learn(self, counts: Counter[int]) -> None:
        self._forecast.learn(counts, (index for index in range(len(self._parameters)) if index not in counts))

    def send_complete_buckets(self) -> None:
        log, buckets = self.ready.log, self.buckets
        # The newest gradient is not final if a hook of the user's comes after ours.
        settled = len(log) - (bool(log) and gradient_hook_count(self._parameters[log[-1]]) > 1)
        while buckets is not None and buckets.can_send_early:
            contents = buckets.contents[buckets.sent]
            if missing := self._forecast.missing_from(contents, log, settled):
                self.ready.notify_at = settled + missing
                return
            buckets.send_next()
            self._forecast.sent(contents)
        self.ready.notify_at = NEVER

    def catch_up(self, is_spoiled: bool) -> None:
        """Some rank has sent buckets, and only the last may be left unsent."""
        if self.buckets is not None:
            self.buckets.pad() if is_spoiled else self.buckets.send_early_ones()

    def drop_buckets(self) -> None:
        self.buckets, self.is_spoiled, self._routes = None, False, None

    def states(self) -> bytes:
        gradients = [parameter.grad for parameter in self._parameters]
        states = bytearray(
            [ABSENT if each is None else SPARSE if each.is_sparse else DENSE for each in gradients]
        )
        if self.buckets is not None and not self.is_spoiled:
            for index in self.buckets.consumed:
                states[index] = DENSE
            for index in self._forecast.late(self.buckets.contents, self.ready.log):
                states[index] = LATE
        return bytes(states)

    def average(self, states: bytes, channel: Channel, step: int) -> None:
        routes = self._route(states)
        if self.buckets is None and routes.dense:
            self._plan(routes.dense, channel)
            routes = self._route(states)
        parameters, buckets = self._parameters, self.buckets
        aside = [_take_dense(parameters[index]) for index in routes.aside]
        sparse = [_take(parameters[index]) for index in routes.sparse]
        if buckets is not None:
            buckets.finish(unwanted={*routes.unused, *routes.aside, *routes.sparse})
        collectives.average(aside, self._group)
        for index, gradient in zip(routes.aside, aside, strict=True):
            # A view's bucket holds what came in time. Otherwise `.grad` kept all of it.
            in_bucket = parameters[index].grad if self._settings.as_views else None
            parameters[index].grad = gradient if in_bucket is None else in_bucket.add_(gradient)
        for index in routes.unused:
            parameters[index].grad = None
        if sparse:
            self._average_sparse(routes.sparse, sparse, channel)
        del buckets
        self._revise_plan(routes, channel, step)

    def _route(self, states: bytes) -> _Routes:
        if self._routes is None or self._routes.states != states:
            planned = self.buckets.planned if self.buckets else frozenset()
            dense = frozenset(index for index, state in enumerate(states) if state >= DENSE)
            self._routes = _Routes(
                states,
                dense,
                aside=sorted(index for index in dense if states[index] == LATE or index not in planned),
                sparse=[index for index, state in enumerate(states) if state == SPARSE],
                unused=[index for index in planned if states[index] == ABSENT],
            )
            self._recent |= dense
        return self._routes

    def _average_sparse(
        self, indices: list[int], gradients: list[torch.Tensor | None], channel: Channel
    ) -> None:
        gradients = [None if gradient is None else gradient.coalesce() for gradient in gradients]
        sizes = channel.gather([collectives.sparse_size(gradient) for gradient in gradients], _OCCASION)
        for position, (index, gradient) in enumerate(zip(indices, gradients, strict=True)):
            parameter, sizes_by_rank = self._parameters[index], [each[position] for each in sizes]
            parameter.grad = collectives.average_sparse(parameter, gradient, sizes_by_rank, self._group)

    def _revise_plan(self, routes: _Routes, channel: Channel, step: int) -> None:
        planned = self.buckets.planned if self.buckets else frozenset()
        wanted = planned.union(routes.aside) if routes.aside else planned
        if step >= FIRST_STEPS and is_audited(step):
            if self._settings.comm_hook is None and step > FIRST_STEPS:
                wanted &= self._recent  # zeros for what is never used would still fill the network
            self._recent = set(routes.dense)
        if wanted != planned:
            self._plan(wanted, channel)

    def _plan(self, wanted: frozenset[int], channel: Channel) -> None:
        """Lay out buckets in the order in which the ranks' gradients arrive."""
        hook = self._settings.comm_hook
        sparse = (
            {index for index, state in enumerate(self._routes.states) if state == SPARSE}
            if self._routes
            else ()
        )
        # A comm hook should see every gradient, and may keep state for each bucket, so it gets one layout.
        spare = [index for index, each in enumerate(self._parameters) if hook and each.requires_grad]
        orders = channel.gather(
            (self.ready.log, [index for index in spare if index not in sparse]), _OCCASION
        )
        when = _fractions(self.buckets.order if self.buckets else [])
        arrived: dict[int, float] = {}
        for log, trainable in orders:
            wanted = wanted.union(trainable)
            for index, fraction in _fractions(log).items():
                arrived[index] = max(fraction, arrived.get(index, 0))
        when |= arrived
        self.drop_buckets()
        if wanted:
            order = sorted(wanted, key=lambda index: (when.get(index, 2), -index))
            self.buckets = make_buckets(self._parameters, order, self._group, self._settings)
        if hook and self._has_planned:
            for cache in _CACHES_BY_BUCKET:
                getattr(hook[0], cache, {}).clear()
        self._has_planned = True


def _fractions(order: Sequence[int]) -> dict[int, float]:
    return {index: (position + 1) / len(order) for position, index in enumerate(order)}


def _take(parameter: torch.Tensor) -> torch.Tensor | None:
    gradient, parameter.grad = parameter.grad, None
    return None if gradient is None else gradient.detach()


def _take_dense(parameter: torch.Tensor) -> torch.Tensor:
    gradient = _take(parameter)
    if gradient is None:
        return torch.zeros_like(parameter)
    # A view still belongs to its bucket, which is about to be filled.
    return gradient.to_dense() if gradient.is_sparse else gradient.clone()


def union(states: Sequence[bytes]) -> bytes:
    distinct = set(states)
    return states[0] if len(distinct) == 1 else bytes(map(max, *distinct))
