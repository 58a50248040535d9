"""One layout of torch's reducer, which sends a bucket only when it is told to."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...torch_private.reducer import Reducer, bucket_layout
from .keywords import Settings


class Buckets:
    """Building one is local. All ranks must give the same `order`: indices, as gradients arrive."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], order: Sequence[int], group: Any, settings: Settings
    ) -> None:
        self._parameters = [parameters[index] for index in order]
        self._slots = sorted(bucket_layout(self._parameters, settings.bucket_bytes), key=max)
        self.order = list(order)
        self.planned = frozenset(order)
        self.contents = [[order[slot] for slot in slots] for slots in self._slots]
        self.as_views = settings.as_views
        self.sent = 0
        self.consumed: set[int] = set()  # with views: gradients that now live in a bucket only
        frozen = [parameter for parameter in self._parameters if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad = True
            self._reducer = Reducer(
                self._parameters,
                self._slots,
                group,
                as_views=settings.as_views,
                batched=settings.batched,
                comm_hook=settings.comm_hook,
            )
        finally:
            for parameter in frozen:
                parameter.requires_grad = False

    @property
    def can_send_early(self) -> bool:
        """The last bucket is kept for `finish`: feeding it makes the reducer write the gradients back."""
        return self.sent < len(self._slots) - 1

    def send_next(self) -> None:
        if not self.sent:
            self._reducer.begin()
        slots = self._slots[self.sent]
        with torch.no_grad():
            for slot in slots:
                gradient = self._parameters[slot].grad
                if gradient is not None and gradient.is_sparse:
                    self._parameters[slot].grad = gradient.to_dense()
            deque(map(self._reducer.feed, slots), maxlen=0)
        self.sent += 1
        if self.as_views and self.sent < len(self._slots):
            self._detach_views(slots)

    def send_early_ones(self) -> None:
        while self.can_send_early:
            self.send_next()

    def finish(self) -> None:
        """Send the rest, and write the averages to `.grad`, zeros included."""
        self.send_early_ones()
        _in_own_backward(self.send_next)
        self.sent, self.consumed = 0, set()

    def pad(self) -> None:
        """Answer the buckets that other ranks have sent. This layout is of no use afterwards."""
        self._reducer.send_zeros(slice(self.sent, -1))

    def _detach_views(self, slots: list[int]) -> None:
        # A late gradient must not be added to a bucket that is in flight.
        for slot in slots:
            if self._parameters[slot].grad is not None:
                self.consumed.add(self.order[slot])
                self._parameters[slot].grad = None


def _in_own_backward(action: Callable[[], None]) -> None:
    """The reducer finishes when the running backward pass does, so give it one that ends at once."""
    with torch.inference_mode(False):
        seed = torch.zeros((), device="cpu", requires_grad=True)
        seed.register_hook(lambda _: action())
        seed.backward()
