"""One number for the bits of many tensors, which the host reads without waiting for the GPU."""

from collections.abc import Iterable, Sequence

import torch

from ..torch_private.reducer import flattened
from .collectives import bit_sum, chunks

_CHUNK_BYTES = 1 << 19  # small tensors are copied together, which costs less than a sum for each
_MODULUS = 1 << 32


def grouped(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """For `Digest`. The result can be kept for as long as the tensors keep their dtype and device."""
    return list(chunks(list(tensors), _CHUNK_BYTES))


class Digest:
    """Of the values that the tensors have when it is made. Equal bits give equal digests on all ranks."""

    def __init__(self, groups: Sequence[list[torch.Tensor]]) -> None:
        self._event: torch.cuda.Event | None = None
        with torch.no_grad():
            sums = [bit_sum(flattened(group)) for group in groups]
            self._sums = [each for each in sums if not each.is_cuda]
            if on_gpu := [each for each in sums if each.is_cuda]:
                device = on_gpu[0].device
                total = torch.stack([each.to(device) for each in on_gpu]).sum()
                on_host = torch.empty((), dtype=total.dtype, device="cpu", pin_memory=True)
                self._sums.append(on_host.copy_(total, non_blocking=True))
                self._event = torch.cuda.current_stream(device).record_event()

    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def value(self) -> int:
        """It waits for the GPU unless `is_ready`."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return sum(map(int, self._sums)) % _MODULUS


def difference(after: int, before: int) -> int:
    """Of two digests' values."""
    return (after - before) % _MODULUS
