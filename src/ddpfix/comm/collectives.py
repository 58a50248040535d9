"""What travels outside the reducer's buckets: weights, buffers, and gradients that are late or sparse."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..reporting import debug
from ..torch_private.reducer import copy_from_flat, flattened

_CHUNK_BYTES = 25 << 20
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def broadcast(
    tensors: Sequence[torch.Tensor], source: int, group: dist.ProcessGroup, device: torch.device, what: str
) -> None:
    """Copy the values of the group's rank `source`, by way of `device`. `what` is for the debug log."""
    for tensor in filter(is_sparse, tensors):
        _broadcast_sparse(tensor, source, group, device, what)
    with torch.inference_mode():
        for chunk in chunks([_stored(each) for each in tensors if each.numel() and not is_sparse(each)]):
            flat = flattened(chunk).to(device)
            if debug.is_on:
                log(f"broadcast from rank {dist.get_global_rank(group, source)}", what, flat, group)
            # As bytes, since neither backend takes every dtype.
            dist.broadcast(flat.view(torch.uint8), dist.get_global_rank(group, source), group=group)
            if group.rank() != source:
                copy_from_flat(chunk, flat.to(chunk[0].device))


def _broadcast_sparse(
    tensor: torch.Tensor, source: int, group: dist.ProcessGroup, device: torch.device, what: str
) -> None:
    """Pickled, since the ranks may have different numbers of entries."""
    if debug.is_on:
        log(f"broadcast from rank {dist.get_global_rank(group, source)}", what, tensor, group)
    sent = [tensor.detach().cpu() if group.rank() == source else None]
    dist.broadcast_object_list(sent, dist.get_global_rank(group, source), group, device)
    if group.rank() != source and (received := sent[0]) is not None:
        with torch.no_grad():
            received = received.to(tensor.device)
            (tensor if tensor.is_sparse else tensor.resize_as_sparse_(received)).copy_(received)


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    # Writing to `.data` keeps the version, which a graph that is retained for a second backward checks.
    return tensor.data.conj() if tensor.is_conj() else tensor.data


def average(gradients: Sequence[torch.Tensor], group: dist.ProcessGroup, what: str) -> None:
    """Replace each gradient with its mean over the ranks, in place."""
    for chunk in chunks(gradients):
        flat = flattened([each.to(chunk[0].device) for each in chunk]).div_(group.size())
        if debug.is_on:
            log("all-reduce", what, flat, group)
        dist.all_reduce(flat, group=group)
        copy_from_flat(chunk, flat)


class SparseSize(NamedTuple):
    """What all ranks must know of each one's sparse gradient before they gather."""

    dimensions: int = 0
    entries: int = 0
    is_dense: bool = False  # a sparse parameter may get a dense gradient

    @classmethod
    def of(cls, gradient: torch.Tensor | None) -> "SparseSize":
        if gradient is None or not is_sparse(gradient):
            return cls(is_dense=gradient is not None)
        return cls(gradient.sparse_dim(), len(_as_coo(gradient).values()))


def _as_coo(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_sparse_coo().coalesce()


def average_sparse(
    parameter: torch.Tensor,
    gradient: torch.Tensor | None,
    sizes: Sequence[SparseSize],
    group: dist.ProcessGroup,
    what: str,
) -> torch.Tensor:
    """The mean of a sparse gradient, or of a sparse parameter's, over the ranks. `sizes` has each rank's.

    NCCL has no sparse all-reduce, so the entries are padded to one length and all-gathered.
    """
    zeros = partial(torch.zeros, dtype=parameter.dtype, device=parameter.device)
    if any(size.is_dense for size in sizes):
        dense = zeros(parameter.shape) if gradient is None else gradient.to_dense()
        average([dense], group, what)
        return dense
    dimensions, most = max(size.dimensions for size in sizes), max(1, *(size.entries for size in sizes))
    indices, values = (
        zeros((most, dimensions), dtype=torch.long),
        zeros((most, *parameter.shape[dimensions:])),
    )
    if gradient is not None:
        gradient = _as_coo(gradient)
        count = len(gradient.values())
        indices[:count] = gradient.indices().T
        values[:count] = gradient.values() / group.size()
    gathered = []
    for own in (indices, values):
        parts = [torch.empty_like(own) for _ in sizes]
        if debug.is_on:
            log("all-gather", what, own, group)
        dist.all_gather(parts, own, group=group)
        gathered.append(torch.cat([part[: size.entries] for part, size in zip(parts, sizes, strict=True)]))
    mean = torch.sparse_coo_tensor(gathered[0].T, gathered[1], parameter.shape, check_invariants=False)
    is_compressed = parameter.layout in (torch.sparse_csr, torch.sparse_csc)
    return mean.coalesce().to_sparse(layout=parameter.layout) if is_compressed else mean.coalesce()


def log(collective: str, what: str, tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Call it before the collective, so that the last line of a job that hangs says where it waits."""
    debug.log(
        f"{collective}: {what} ({tensor.numel()} {tensor.dtype} values on {tensor.device}, "
        f"group {group.group_name})"
    )


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A sum of each tensor's bits. Reading them waits for the GPU, once."""
    if not tensors:
        return []
    with torch.no_grad():
        sums = [bit_sum(tensor).to(tensors[0].device) for tensor in tensors]
        return torch.stack(sums).tolist()


def bit_sum(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    kind = {1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32)
    # The sum keeps the elements' width and may overflow, since a wider one would copy the tensor first.
    return flat.as_strided(flat.shape, (1,)).view(kind).sum(dtype=kind).long()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in ordinary memory."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_readable(tensor: torch.Tensor) -> bool:
    """Like `is_plain`, for a tensor of the script's, which may be empty or belong to `vmap`."""
    try:
        return is_plain(tensor) and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _SPARSE_LAYOUTS


def can_broadcast(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or is_sparse(tensor)


def chunks(tensors: Sequence[torch.Tensor], limit: int = _CHUNK_BYTES) -> Iterator[list[torch.Tensor]]:
    """Runs of tensors that can be flattened together, of a bounded size to limit the memory that takes."""
    kinds: dict[tuple[torch.dtype, bool], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor)
    for alike in kinds.values():
        chunk: list[torch.Tensor] = []
        size = 0
        for tensor in alike:
            if chunk and size + tensor.nbytes > limit:
                yield chunk
                chunk, size = [], 0
            chunk.append(tensor)
            size += tensor.nbytes
        yield chunk
