"""One number for the bits of many tensors, which the host reads without waiting for the GPU."""

from collections.abc import Iterable, Sequence

import torch

from ..torch_private.reducer import flattened
from .collectives import bit_sum, chunks

_CHUNK_BYTES = 1 << 19  # small tensors are copied together, which costs less than a sum for each
_ORDERED_BYTES = 1 << 15
_MODULUS = 1 << 32

_Scratch = dict[tuple[torch.dtype, torch.device], torch.Tensor]


def grouped(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """For `Digest`. Those of a group have rows of one shape, so they can be joined as they are."""
    by_row: dict[torch.Size | None, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_row.setdefault(tensor.shape[1:] if tensor.ndim else None, []).append(tensor)
    return [group for alike in by_row.values() for group in chunks(alike, _CHUNK_BYTES)]


class Digest:
    """Of the values that the tensors have when it is made. Equal bits give equal digests on all ranks."""

    def __init__(self, groups: Sequence[list[torch.Tensor]], ordered: Sequence[torch.Tensor] = ()) -> None:
        """`ordered`: further tensors, for which the order of the values counts too. They cost more."""
        self._event: torch.cuda.Event | None = None
        with torch.no_grad():
            scratch: _Scratch = {}
            sums = [each for group in groups for each in _sums_of(group, scratch)]
            sums += [ordered_sum(flattened(group)) for group in chunks(ordered, _ORDERED_BYTES)]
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


def _sums_of(group: list[torch.Tensor], scratch: _Scratch) -> list[torch.Tensor]:
    first = group[0]
    if len(group) == 1:
        return [bit_sum(first)]
    # A new copy for each group would fragment the heap, which then grows by the size of all the weights.
    if (joined := scratch.get((first.dtype, first.device))) is None:
        joined = scratch[first.dtype, first.device] = first.new_empty(0)
    try:
        return [bit_sum((torch.cat if first.ndim else torch.stack)(group, out=joined.resize_(0)))]
    except RuntimeError:  # the script has resized or moved one since they were grouped
        return [bit_sum(each) for each in group]


def ordered_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `bit_sum` alone, it tells apart two permutations, or two masks with as many ones."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    head = flat.as_strided(flat.shape, (1,)).view(torch.uint8)[:_ORDERED_BYTES]
    weights = torch.arange(len(head), dtype=torch.int32, device=head.device).square()
    return bit_sum(flat) + (weights * head).sum(dtype=torch.int32)


def difference(after: int, before: int) -> int:
    """Of two digests' values."""
    return (after - before) % _MODULUS
