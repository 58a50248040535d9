"""One layout of torch's reducer, which sends a bucket only when it is told to."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..torch_private.reducer import Reducer, bucket_layout, copy_each
from .keywords import Settings


def make_buckets(
    parameters: Sequence[torch.Tensor], order: Sequence[int], group: Any, settings: Settings
) -> "Buckets":
    """Local. All ranks must give the same `order`: indices of parameters, as their gradients arrive."""
    layout = sorted(bucket_layout([parameters[index] for index in order], settings.bucket_bytes), key=max)
    contents = [[order[position] for position in positions] for positions in layout]
    # A comm hook reads each parameter's shape, and views are the reducer's own.
    kind = _LooseBuckets if settings.comm_hook is not None or settings.as_views else _PackedBuckets
    return kind(parameters, contents, group, settings)


class Buckets:
    _reducer: Reducer

    def __init__(self, parameters: Sequence[torch.Tensor], contents: list[list[int]]) -> None:
        self.contents = contents
        self.order = [index for bucket in contents for index in bucket]
        self.planned = frozenset(self.order)
        self.sent = 0
        self.consumed: set[int] = set()  # with views: gradients that now live in a bucket only
        self._members = [[parameters[index] for index in bucket] for bucket in contents]

    @property
    def can_send_early(self) -> bool:
        """The last bucket is kept for `finish`: feeding it makes the reducer wait for all of them."""
        return self.sent < len(self.contents) - 1

    def send_next(self) -> None:
        if not self.sent:
            self._reducer.begin()
        with torch.no_grad():
            self._feed(self.sent)
        self.sent += 1

    def send_early_ones(self) -> None:
        while self.can_send_early:
            self.send_next()

    def finish(self, unwanted: Collection[int]) -> None:
        """Send the rest, and write the averages to `.grad`. Those in `unwanted` may get one or not."""
        self.send_early_ones()
        _in_own_backward(self.send_next)
        self.sent, self.consumed = 0, set()

    def pad(self) -> None:
        """Answer the buckets that other ranks have sent. This layout is of no use afterwards."""
        self._reducer.send_zeros(slice(self.sent, -1))

    def _feed(self, bucket: int) -> None:
        raise NotImplementedError


class _LooseBuckets(Buckets):
    """The reducer holds the parameters themselves, as in stock DDP."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], contents: list[list[int]], group: Any, settings: Settings
    ) -> None:
        super().__init__(parameters, contents)
        self._as_views = settings.as_views
        slots = iter(range(len(self.order)))
        self._slots = [[next(slots) for _ in bucket] for bucket in contents]
        held = [parameters[index] for index in self.order]
        _densify(held)
        frozen = [parameter for parameter in held if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad = True
            self._reducer = Reducer(
                held, self._slots, group, as_views=settings.as_views, comm_hook=settings.comm_hook
            )
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
        self._hide_views()

    def finish(self, unwanted: Collection[int]) -> None:
        super().finish(unwanted)
        self._hide_views()

    def _hide_views(self) -> None:
        """A cast sets `grad.data`. On the reducer's own view, that would cut it off from its bucket."""
        for members in self._members if self._as_views else ():
            for parameter in members:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.detach()

    def _feed(self, bucket: int) -> None:
        _densify(self._members[bucket])
        deque(map(self._reducer.feed, self._slots[bucket]), maxlen=0)
        if self._as_views and self.can_send_early:  # a late gradient must not be added to a bucket in flight
            for index, parameter in zip(self.contents[bucket], self._members[bucket], strict=True):
                if parameter.grad is not None:
                    self.consumed.add(index)
                    parameter.grad = None


class _PackedBuckets(Buckets):
    """The reducer holds one flat stand-in to a bucket, so its cost does not grow with the tensors.

    Gradients are copied in and out in batches. They stay the tensors that autograd made.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], contents: list[list[int]], group: Any, settings: Settings
    ) -> None:
        super().__init__(parameters, contents)
        self._stand_ins: list[Any] = [_stand_in(members) for members in self._members]
        self._reducer = Reducer(
            self._stand_ins, [[each] for each in range(len(contents))], group, as_views=True
        )
        self._places = [
            _places(stand_in.grad, members)
            for stand_in, members in zip(self._stand_ins, self._members, strict=True)
        ]

    def _feed(self, bucket: int) -> None:
        members, places = self._members[bucket], self._places[bucket]
        try:
            copy_each(places, [parameter.grad for parameter in members])
        except (TypeError, RuntimeError):  # a search for None and for sparse would slow every step
            _densify(members)
            self._stand_ins[bucket].grad.zero_()
            gradients, places = _with_gradients(members, places)
            copy_each(places, gradients)
        self._reducer.feed(bucket)

    def finish(self, unwanted: Collection[int]) -> None:
        super().finish(unwanted)
        for indices, members, places in zip(self.contents, self._members, self._places, strict=True):
            try:
                copy_each([parameter.grad for parameter in members], places)
            except TypeError:
                for index, parameter in zip(indices, members, strict=True):
                    if parameter.grad is None and index not in unwanted:
                        parameter.grad = torch.empty_like(parameter)
                copy_each(*_with_gradients(members, places))


def _with_gradients(members: list[torch.Tensor], places: list[torch.Tensor]) -> tuple[list[Any], list[Any]]:
    kept = [position for position, parameter in enumerate(members) if parameter.grad is not None]
    return [members[position].grad for position in kept], [places[position] for position in kept]


def _stand_in(members: Sequence[torch.Tensor]) -> torch.Tensor:
    """One value, expanded to the bucket's length. The reducer swaps its gradient for the bucket itself."""
    value = members[0].new_zeros(1)
    size = sum(member.numel() for member in members)
    if value.is_complex():  # older reducers send only real numbers
        value, size = value.real.clone(), 2 * size
    stand_in = value.expand(size).detach().requires_grad_()
    stand_in.grad = stand_in.detach()
    return stand_in


def _places(flat: Any, members: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each gradient's part of a bucket, laid out like its parameter so that batched copies stay fast."""
    if members[0].is_complex():
        flat = torch.view_as_complex(flat.view(-1, 2))
    parts = flat.split([member.numel() for member in members])
    return [
        part.as_strided(member.shape, _dense_strides(member))
        for part, member in zip(parts, members, strict=True)
    ]


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def _densify(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def _in_own_backward(action: Callable[[], None]) -> None:
    """The reducer finishes when the running backward pass does, so give it one that ends at once."""
    with torch.inference_mode(False):
        seed = torch.zeros((), device="cpu", requires_grad=True)
        seed.register_hook(lambda _: action())
        seed.backward()
