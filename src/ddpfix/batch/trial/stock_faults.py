"""What stock DataParallel would get wrong about a call that a trial found a right split for."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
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
    whole: ChunkResult,
    rules: GatherRules,
    line: Location | None,
) -> Iterator[Finding]:
    for name, value in scatter.arguments.named():
        if name == COUNT:  # Trainer gives a stock wrapper one copy of it for each GPU
            continue
        for problem in _argument_faults(name, value, scatter):
            action = "split by sample, or copied whole."
            yield SPLIT_ARGUMENT.finding("", line, problem=f"Stock DataParallel {problem}.", action=action)
    for problem in _result_faults(chunks, whole, rules):
        action = "joined to the one-device result."
        yield JOINED_RESULT.finding("", line, problem=f"Stock DataParallel {problem}.", action=action)


def _argument_faults(path: str, value: Any, scatter: Scatter) -> Iterator[str]:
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


def _result_faults(chunks: Sequence[ChunkResult], whole: ChunkResult, rules: GatherRules) -> Iterator[str]:
    yield from _ungathered("output", whole.result)
    for path, fitted in rules.leaves.items():
        if path.startswith("output") and isinstance(fitted[0], Concatenate) and fitted[0].fill is not None:
            yield f"could not join {path}, which each replica pads to its own longest"
    results = (tensors_in(each.result) for each in (whole, *chunks))
    for expected, *losses in zip(*results, strict=False):
        if expected.dim() == 0 and expected.requires_grad and all(each.dim() == 0 for each in losses):
            added = sum(each.detach().to(expected.device) for each in losses)
            if not any(are_close(each, expected, rules.tolerance) for each in (added, added / len(losses))):
                yield "would return one loss for each replica, and neither their mean nor their sum is right"


def _ungathered(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, _STOCK_OPENS):
        for key, part in (parts_of(value) or {}).items():
            yield from _ungathered(path + label(key), part)
    elif value is not None and (
        isinstance(value, str) or not isinstance(value, Iterable)
    ):  # stock zips those
        yield f"could not join {path}, a {type(value).__name__}"
