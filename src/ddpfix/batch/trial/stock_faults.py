"""What stock DataParallel would get wrong about a call that a trial found a right split for."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...integrations.transformers import COUNT
from ...reporting import Finding, Location
from ...utils.trees import label, parts_of, tensors_in
from ..chunk import ChunkResult
from ..closeness import are_close
from ..gather.learned import GatherRules
from ..gather.ops import Concatenate
from ..rules import JOINED_RESULT, SPLIT_ARGUMENT
from ..scatter import Scatter

_STOCK_OPENS = (dict, list, tuple)
_MAX_DEPTH = 12
_ROUNDING_ULPS = 4
_OF_SPREAD = 0.01


def line_of_forward(model: nn.Module) -> Location | None:
    forward: Any = inspect.unwrap(model.forward)
    code = getattr(forward, "__code__", None)
    if code is None:
        return None
    # The first line of decorated code is the decorator's.
    lines = (Location(code.co_filename, code.co_firstlineno + offset) for offset in range(30))
    first = next(lines)
    return (
        next((each for each in lines if each.source.startswith("def ")), first)
        if first.source[:1] == "@"
        else first
    )


def stock_faults(
    scatter: Scatter,
    chunks: Sequence[ChunkResult],
    gathered: Any,
    rules: GatherRules,
    line: Location | None,
) -> Iterator[Finding]:
    """`gathered` is the one-device result, as ddpfix joined it from the chunks' results."""
    for name, value in scatter.arguments.named():
        if name == COUNT:  # Trainer gives a stock wrapper one copy of it for each GPU
            continue
        for problem in _argument_faults(name, value, scatter):
            action = "split by sample, or copied whole."
            yield SPLIT_ARGUMENT.finding("", line, problem=f"Stock DataParallel {problem}.", action=action)
    is_scaled = scatter.arguments.kwargs.get(COUNT) is not None
    for problem in _result_faults(chunks, gathered, rules, is_scaled):
        action = "joined to the one-device result."
        yield JOINED_RESULT.finding("", line, problem=f"Stock DataParallel {problem}.", action=action)


def _argument_faults(path: str, value: Any, scatter: Scatter) -> Iterator[str]:
    path = scatter.first_path(value) or path  # one object may be passed twice, as ids and as labels
    if isinstance(value, torch.Tensor):
        if scatter.dims.get(path):
            yield f"would cut `{path}` along dim 0, but its batch is in dim {scatter.dims[path]}"
        if path not in scatter.dims:
            yield f"would try to cut `{path}`, which has no batch dimension"
    elif path in scatter.dims:
        yield f"would not split `{path}`, which has one item for each sample"
    elif isinstance(value, _STOCK_OPENS):
        for key, part in list((parts_of(value) or {}).items())[:100]:
            yield from _argument_faults(f"{path}.{key}", part, scatter) if path.count(".") < 8 else ()
    elif any(name.startswith(f"{path}.") for name in scatter.dims):
        yield f"would not split `{path}`, a {type(value).__name__}"


def _result_faults(
    chunks: Sequence[ChunkResult], gathered: Any, rules: GatherRules, is_scaled: bool
) -> Iterator[str]:
    for path, fitted in rules.leaves.items():
        if path.startswith("output") and isinstance(fitted[0], Concatenate) and fitted[0].fill is not None:
            yield f"could not join {path}, which each replica pads to its own longest"
    results = [each.result for each in chunks]
    yield from _ungathered("output", results, is_on_gpus=chunks[0].device.type == "cuda")
    # Trainer, and scripts that follow it, take the mean of a result that is named "loss".
    averaged = gathered.get("loss") if isinstance(gathered, dict) and not is_scaled else None
    for expected, *losses in zip(*map(tensors_in, (gathered, *results)), strict=False):
        if expected.dim() == 0 and all(each.dim() == 0 and each.requires_grad for each in losses):
            parts = torch.stack([each.detach().to(expected.device) for each in losses])
            if _equals(parts.mean(), expected, parts, rules.tolerance):
                continue
            if not _equals(parts.sum(), expected, parts, rules.tolerance):
                yield "would return one loss for each replica, and neither their mean nor their sum is right"
            elif expected is averaged:
                yield "would return a loss for each replica, and Trainer would average what it should add"


def _equals(value: torch.Tensor, expected: torch.Tensor, parts: torch.Tensor, tolerance: float) -> bool:
    """An untrained model's loss is nearly the same on any samples, so wrong weights hardly change it.

    They show in proportion to how far the parts are apart.
    """
    error, spread = (value - expected).abs(), (parts - parts[0]).abs().max()
    rounding = _ROUNDING_ULPS * torch.finfo(parts.dtype).eps * expected.abs()
    return are_close(value, expected, tolerance) and not error > max(rounding, _OF_SPREAD * spread)


def _ungathered(path: str, values: Sequence[Any], *, is_on_gpus: bool, depth: int = 0) -> Iterator[str]:
    """Where torch's `gather` would raise on these values, one from each replica."""
    first = values[0]
    if first is None or depth > _MAX_DEPTH:
        return
    if isinstance(first, torch.Tensor):
        if is_on_gpus and first.device.type == "cpu":
            yield f"could not join {path}, which is on the CPU"
        elif not first.is_nested and len({getattr(each, "shape", ())[1:] for each in values}) > 1:
            yield f"could not join {path}, whose shape differs between the replicas beyond dim 0"
    elif isinstance(first, _STOCK_OPENS) and not isinstance(first, torch.Size):
        tables = [parts_of(each) or {} for each in values]
        for key in filter(lambda key: all(key in each for each in tables), tables[0]):
            parts = [each[key] for each in tables]
            yield from _ungathered(path + label(key), parts, is_on_gpus=is_on_gpus, depth=depth + 1)
    elif not _can_rebuild(values):
        yield f"could not join {path}, a {type(first).__name__}"


def _can_rebuild(values: Sequence[Any]) -> bool:
    """torch zips any other object, and gives the joined items to its class. Some caches are made for that."""
    try:
        with torch.no_grad():
            _rebuilt(values, 0)
    except torch.cuda.OutOfMemoryError:
        return True
    except Exception:
        return False
    return True


def _rebuilt(values: Sequence[Any], depth: int) -> Any:
    first = values[0]
    if first is None:
        return None
    if isinstance(first, torch.Tensor):
        return torch.cat([torch.atleast_1d(each.to(first.device)) for each in values])
    if isinstance(first, str | Iterator) or depth > _MAX_DEPTH:
        raise TypeError("its class cannot build it again from its items")
    if isinstance(first, dict):
        return type(first)((key, _rebuilt([each[key] for each in values], depth + 1)) for key in first)
    items = (_rebuilt(parts, depth + 1) for parts in zip(*values, strict=True))
    return getattr(type(first), "_make", type(first))(items)
