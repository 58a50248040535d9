"""`gather`: the whole batch, from each rank's part of it."""

import pickle
import sys
import zlib
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from ..epochs.record import spans_for
from ..epochs.repeats import Repeats
from ..utils.compiling import uncompiled
from .own_part import with_gradient
from .peers import Peers, is_alone
from .rules import LIST_OF_SAMPLES, advise
from .structure import LeafKind, Structure, ValueLeaf, first_difference
from .transfer import Spec, Transfer

Value = TypeVar("Value")

_ARRAYS = (LeafKind.TENSOR, LeafKind.ARRAY)
_SEEN_LINES: set[str] = set()


@uncompiled
def gather(value: Value, *, pad_value: float | None = None) -> Value:
    """Concatenate the ranks' tensors along dim 0, in rank order. Call it on every rank.

    It looks into tuples, lists and mappings, and joins lists of plain objects. Samples that `shard` repeated
    to even out the ranks are left out. If every rank computes the same loss from the result, the model gets
    the one-device gradient. With one process, the result is `value` itself.

    Args:
        value: this rank's part. A tensor with no dimensions counts as one row.
        pad_value: fills the end of the other dimensions where they differ between ranks, as lengths do.
    """
    if pad_value is not None and not isinstance(pad_value, int | float):
        raise TypeError(f"ddpfix.gather: `pad_value` takes a number, not {pad_value!r}.")
    if is_alone():
        return value
    peers, structure = Peers("gather"), Structure(value)
    tensors = {path: _as_tensor(leaf) for path, leaf in structure.leaves.items() if leaf.kind in _ARRAYS}
    others = {path: leaf.value for path, leaf in structure.leaves.items() if path not in tensors}
    # The outline itself is sent only if the ranks' checksums of it differ.
    outline = zlib.crc32(repr((sorted(structure.outline.items()), pad_value)).encode())
    header = outline, peers.line_id, others, spans_for(peers.where)
    transfer = Transfer(peers, list(tensors.values()), header)
    outlines, line_ids, others_by_rank, spans = zip(*transfer.headers, strict=True)
    if len(set(outlines)) > 1:
        described = peers.all_gather({**structure.outline, "pad_value": repr(pad_value)}, "the structure")
        raise _error(peers, first_difference(described))

    repeats, gathered = Repeats(spans, peers.where, advise), {}
    specs = dict(zip(tensors, zip(*transfer.specs, strict=True), strict=True))
    for path, column in specs.items():
        _check_shapes(peers, path, column, can_pad=pad_value is not None)
    if (
        peers.where not in _SEEN_LINES
    ):  # a short last batch may have as many samples as a list has items by chance
        _SEEN_LINES.add(peers.where)
        _check_lists(peers, structure, specs, repeats)
    for path, parts in zip(tensors, zip(*transfer.receive(), strict=True), strict=True):
        leaf = structure.leaves[path]
        kept = repeats.rows_to_keep([len(part) for part in parts], leaf.place_in_list)
        site = (line_ids, path) if any(spec.requires_grad for spec in specs[path]) else None
        whole = _concatenate(peers, tensors[path], parts, kept, pad_value, site)
        gathered[path] = whole.numpy() if leaf.kind is LeafKind.ARRAY else whole
    for path in others:
        by_rank = [each[path] for each in others_by_rank]
        if structure.leaves[path].kind is LeafKind.OBJECTS:
            gathered[path] = _join(others[path], by_rank, repeats.rows_to_keep(list(map(len, by_rank))))
        else:
            _check_equal(peers, path, by_rank)
            gathered[path] = others[path]
    return structure.with_leaves(gathered)


def _as_tensor(leaf: ValueLeaf) -> torch.Tensor:
    tensor = leaf.value if leaf.kind is LeafKind.TENSOR else torch.from_numpy(leaf.value.copy())
    return tensor if tensor.dim() else tensor[None]


def _check_shapes(peers: Peers, path: str, specs: Sequence[Spec], can_pad: bool) -> None:
    # As in torch.cat, a tensor of shape (0,) goes with any other.
    filled = [(rank, spec) for rank, spec in enumerate(specs) if spec.shape != (0,)]
    for rank, spec in filled[1:]:
        first_rank, first = filled[0]
        if spec.dtype != first.dtype:
            fault = f"{path} is {first.dtype} on rank {first_rank}, and {spec.dtype} on rank {rank}"
            raise _error(peers, f"{fault}. Convert it to one dtype")
        if len(spec.shape) != len(first.shape) or (spec.shape[1:] != first.shape[1:] and not can_pad):
            fault = f"{path} has shape {first.shape} on rank {first_rank}, and {spec.shape} on rank {rank}"
            if len(spec.shape) != len(first.shape):
                raise _error(peers, f"{fault}. A bare squeeze() does this to a batch of one sample")
            raise _error(peers, f"{fault}. Put the samples along dim 0, or pass pad_value=0 to pad the rest")


def _check_lists(peers: Peers, structure: Structure, specs: dict[str, Any], repeats: Repeats) -> None:
    """Warns of a sequence with as many items as there are samples, whose tensors have no row for each."""
    for path, items in structure.uniform_sequences().items():
        rows = [[spec.shape[0] for spec in specs[each]] for each in specs if each.startswith(f"{path}[")]
        has_rows = any(map(repeats.counts_samples, rows))
        if not has_rows and repeats.counts_samples([items] * peers.size):
            problem = (
                f"In {peers.function}, {path} seems to have one item for each sample. {LIST_OF_SAMPLES.why}"
            )
            advise(LIST_OF_SAMPLES.finding("", peers.line, problem=problem, action="the samples were mixed."))


def _check_equal(peers: Peers, path: str, by_rank: list[Any]) -> None:
    for rank, other in enumerate(by_rank):
        if (
            other is not by_rank[0]
            and other != by_rank[0]
            and pickle.dumps(other) != pickle.dumps(by_rank[0])
        ):
            fault = f"{path} is {by_rank[0]!r} on rank 0, and {other!r} on rank {rank}"
            raise _error(peers, f"{fault}. Put it in a list to get every rank's, or use ddpfix.mean")


def _error(peers: Peers, text: str) -> RuntimeError:
    return RuntimeError(f"ddpfix: the ranks gave different values to {peers.where}: {text}.")


def _join(own: Any, by_rank: list[Any], kept: list[list[range]]) -> Any:
    joined = [part[row] for part, runs in zip(by_rank, kept, strict=True) for run in runs for row in run]
    return type(own)(joined) if isinstance(own, list | tuple) else sys.modules["numpy"].array(joined)


def _concatenate(
    peers: Peers,
    own: torch.Tensor,
    parts: Sequence[torch.Tensor],
    kept: list[list[range]],
    pad_value: float | None,
    site: Hashable | None,
) -> torch.Tensor:
    """`site` is None if no rank's part needs a gradient."""
    filled = [part for part in parts if part.shape != (0,)] or parts
    rows = [sum(map(len, runs)) for runs in kept]
    shape = sum(rows), *map(max, zip(*(part.shape[1:] for part in filled), strict=True))
    # An empty placeholder may have been made on the CPU, beside the other ranks' tensors on GPUs.
    device = filled[0].device if own.shape == (0,) and filled[0].is_cuda else own.device

    def compute() -> torch.Tensor:
        whole = torch.empty(shape, dtype=filled[0].dtype, device=device)
        if pad_value is not None and any(part.shape[1:] != shape[1:] for part in filled):
            whole.fill_(pad_value)
        start = 0
        for part, runs in zip(parts, kept, strict=True):
            for run in runs:
                _block(whole, start, len(run), part.shape).copy_(part[run.start : run.stop])
                start += len(run)
        return whole

    if site is None:
        return compute()
    own_gradient = partial(_own_rows, sum(rows[: peers.rank]), kept[peers.rank], own.shape)
    # A loss may be the same on all ranks only while their parts are of one size.
    site = site, len(set(rows)) == 1
    return with_gradient(peers, site, compute, own.to(device, filled[0].dtype), own_gradient)


def _own_rows(start: int, kept: list[range], shape: torch.Size, gradient: torch.Tensor) -> torch.Tensor:
    if kept == [range(shape[0])]:
        return _block(gradient, start, shape[0], shape)
    own = gradient.new_zeros(shape)
    for run in kept:
        own[run.start : run.stop] = _block(gradient, start, len(run), shape)
        start += len(run)
    return own


def _block(whole: torch.Tensor, start: int, rows: int, shape: torch.Size) -> torch.Tensor:
    """Some rows of the result, without the padding around a part of this shape."""
    return whole[(slice(start, start + rows), *map(slice, shape[1:]))]
