"""Whether the ranks have the same data. It loads no sample, since that may be slow or draw random numbers."""

import io
import os
import pickle
import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from ...comm.collectives import checksums, is_plain
from ..peers import Peers
from ..rules import DATASETS_DIFFER, advise

_MAX_VALUES = 32  # from each sequence
_MAX_DEPTH = 4


def have_same_length(peers: Peers, loader: DataLoader[Any], sampler: Any, split_batches: bool) -> bool:
    """A collective. It warns if the data differs in any way, and raises where the ranks cannot go on."""
    parts: dict[str, object] = {}
    # A stream may be split already, and a DistributedSampler is.
    if not isinstance(loader.dataset, IterableDataset):
        parts = {
            "the length of the data set": _length(loader.dataset),
            **dict(_tables(loader.dataset, "dataset")),
        }
        if not isinstance(sampler, DistributedSampler):
            parts["the length of the sampler"] = _length(sampler)
            parts["sampler.indices"] = digest(getattr(sampler, "indices", None))
    settings = (
        f"split_batches=True and batch_size={loader.batch_size}" if split_batches else "split_batches=False"
    )
    messages = peers.all_gather((settings, parts), "a summary of the data set")
    first_settings, first = messages[0]
    for rank, (other_settings, _) in enumerate(messages):
        if other_settings != first_settings:
            raise RuntimeError(
                f"ddpfix: at {peers.where}, rank 0 has {first_settings}, and rank {rank} has "
                f"{other_settings}. Make the same loaders on every rank, in the same order."
            )
    differences = [
        (name, rank, other[name])
        for name in sorted(first, key=lambda name: not name.startswith("the length"))
        for rank, (_, other) in enumerate(messages)
        if other.get(name, first[name]) != first[name]
    ]
    if not differences:
        return True
    name, rank, value = differences[0]
    is_length = name.startswith("the length")
    fault = (
        f"is {first[name]} on rank 0 and {value} on rank {rank}"
        if is_length
        else f"differs between ranks 0 and {rank}"
    )
    problem = f"The ranks have different data sets: {name} {fault}."
    if is_length and split_batches:
        raise RuntimeError(
            f"ddpfix: {peers.where} cannot split the batches. {problem} {DATASETS_DIFFER.remedy}"
        )
    action = "each rank takes a share of its own data set."
    advise(DATASETS_DIFFER.finding("", peers.line, problem=f"{problem} {DATASETS_DIFFER.why}", action=action))
    return not is_length


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _tables(dataset: Any, path: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, int]]:
    """A digest of each attribute that has one entry for each sample, also in the data sets that it wraps."""
    length = _length(dataset)
    if isinstance(dataset, list | tuple | range | torch.Tensor) or not hasattr(dataset, "__dict__"):
        yield path, digest(dataset)
        return
    for name, held in vars(dataset).items():
        is_table = length is not None and _length(held) == length and not isinstance(held, str)
        if isinstance(held, Dataset) or (name == "dataset" and held is not None):
            if depth:
                yield from _tables(held, f"{path}.{name}", depth - 1)
        elif isinstance(held, list | tuple) and held and (isinstance(held[0], Dataset) or not is_table):
            for index, each in enumerate(held[:_MAX_VALUES]):
                if depth and (
                    isinstance(each, Dataset) or (isinstance(each, torch.Tensor) and _length(each) == length)
                ):
                    yield from _tables(each, f"{path}.{name}[{index}]", depth - 1)
        elif is_table:
            yield f"{path}.{name}", digest(held)


def digest(value: object) -> int:
    """Equal for equal values in any process. It reads a few entries of each part, and skips unknown types."""
    return zlib.crc32(repr(_summary(value, _MAX_DEPTH, _MAX_VALUES)).encode())


def whole_digest(sample: object) -> int:
    """Like `digest`, but of all that can be pickled."""
    data = io.BytesIO()
    try:
        _ContentPickler(data).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError):
        return digest(sample)
    return zlib.crc32(data.getbuffer())


class _ContentPickler(pickle.Pickler):
    """Replaces what pickles differently in each process: a tensor has its address, and a set its order."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return digest(value), checksums([value]) if is_plain(value) else None
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None


def _summary(value: Any, depth: int, width: int) -> object:
    numpy = sys.modules.get("numpy")
    if isinstance(value, bool | int | float | str | bytes | range | os.PathLike):
        return value
    if isinstance(value, torch.Tensor):
        if not is_plain(value):
            return None
        steps = (max(1, size // (width if dim == 0 else 4)) for dim, size in enumerate(value.shape))
        return value.detach()[tuple(slice(None, None, step) for step in steps)].flatten()[:1024].tolist()
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        value = value.flat[:: max(1, value.size // (8 * width) | 1)].tolist()
        return _summary(value, depth, len(value))
    if not depth:
        return None
    if hasattr(type(value), "iloc"):  # a pandas table
        return _summary(value.iloc[:width].to_numpy(), depth, width)
    if hasattr(type(value), "to_pydict"):  # an Arrow table, as in Hugging Face's data sets
        value = value.slice(0, width).to_pydict()
    if isinstance(value, Mapping):
        value = list(islice(value.values(), width))
    if isinstance(value, list | tuple):
        plain: Any = list if isinstance(value, list) else tuple  # a subclass may load samples in __getitem__
        step = max(1, plain.__len__(value) // max(width, 1))
        return [_summary(each, depth - 1, 8) for each in plain.__getitem__(value, slice(None, None, step))]
    return None
