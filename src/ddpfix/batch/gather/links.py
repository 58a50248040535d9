"""Puts a gathered tensor on the gradient's path from the results that were computed from it.

If forward returns both `hidden` and a loss computed from it, the gathered `hidden` is a copy outside the
loss's graph. `autograd.grad(loss, hidden)` would raise, and a hook on `hidden` would never be called.

So the loss gets an edge to the gathered tensor. When the script has asked for such a gradient, the edge sends
it through the gathered tensor, and subtracts it again behind that, since the chunks also get it directly.
When the script has not asked, the edge carries nothing.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ...torch_private.modules import backward_hook_table, is_full_backward
from ...utils.trees import map_tensors
from . import ops

# By path, and with sources before their users: the results that each result is directly computed from.
Sources = dict[str, tuple[str, ...]]


def find_sources(results: Mapping[str, torch.Tensor], concatenated: Sequence[str]) -> Sources:
    """In a trial, from the graph of the whole batch. Only a concatenated result can be a source."""
    paths = {(results[path].grad_fn, results[path].output_nr): path for path in concatenated}
    behind: dict[Node | None, frozenset[str]] = {None: frozenset()}
    pending = [result.grad_fn for result in results.values()]
    while pending:
        node = pending.pop()
        if node is None or node in behind:
            continue
        if missing := [following for following, _ in node.next_functions if following not in behind]:
            pending += [node, *missing]
        else:
            found = ({paths[edge]} if edge in paths else behind[edge[0]] for edge in node.next_functions)
            behind[node] = frozenset().union(*found)
    order = {node: position for position, node in enumerate(behind)}
    used = {source for result in results.values() for source in behind[result.grad_fn]}
    linked = [path for path, result in results.items() if behind[result.grad_fn] or path in used]
    linked.sort(key=lambda path: order[results[path].grad_fn])
    return {path: tuple(sorted(behind[results[path].grad_fn])) for path in linked}


class GatheredTensor(NamedTuple):
    """A tensor with a graph that the gatherer made, and the replicas' tensors that it was made from."""

    tensor: torch.Tensor
    chunks: Sequence[Any]


class _SourceResult(NamedTuple):
    """What backward needs of a concatenated result. It holds none of the values."""

    edges: list[GradientEdge]
    shapes: list[torch.Size]
    concatenate: ops.GatherOp
    options: dict[str, Any]  # its dtype and device


class _Requests:
    """Whether the script wants the gradient of any of one call's gathered tensors."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self._hook_tables: list[Mapping[int, object]] = []  # they outlive a tensor that the script drops

    def watch(self, tensor: torch.Tensor) -> None:
        self._tensors.append(weakref.ref(tensor))
        self._hook_tables.append(backward_hook_table(tensor))

    def exist(self) -> bool:
        is_retained = any(getattr(tensor(), "retains_grad", False) for tensor in self._tensors)
        return is_retained or any(self._hook_tables) or not is_full_backward()


def linked(
    value: Any,
    sources: Sources,
    gathered: Mapping[str, GatheredTensor],
    rules: Mapping[str, Sequence[ops.GatherOp]],
    sizes: Sequence[int],
) -> Any:
    """`value`, with each gathered tensor that `sources` names replaced by one that has those edges."""
    requests = _Requests(sizes)
    used = {path for paths in sources.values() for path in paths}
    described: dict[str, _SourceResult] = {}
    replacements: dict[int, torch.Tensor] = {}
    for path in filter(gathered.__contains__, sources):
        tensor, chunks = gathered[path]
        known = [each for each in sources[path] if each in described]
        pairs = [(replacements[id(gathered[each].tensor)], gathered[each].tensor) for each in known]
        inputs = (each for pair in pairs for each in pair)
        result = _Link.apply(requests, [described[each] for each in known], tensor, *inputs)
        replacements[id(tensor)] = result
        if path in used and all(chunk.grad_fn is not None for chunk in chunks):
            op = rules[path][0]
            op = replace(op, fill=0) if isinstance(op, ops.Concatenate) and op.fill is not None else op
            edges, shapes = list(map(get_gradient_edge, chunks)), [chunk.shape for chunk in chunks]
            described[path] = _SourceResult(
                edges, shapes, op, {"dtype": tensor.dtype, "device": tensor.device}
            )
            requests.watch(result)
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), value)


class _Link(torch.autograd.Function):
    """The identity on `result`. For each source it also takes the script's tensor, and that one's input."""

    @staticmethod
    def forward(
        ctx: Any, requests: _Requests, sources: list[_SourceResult], result: torch.Tensor, *pairs: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.requests, ctx.sources = requests, sources
        ctx.root = _root_of(result) if sources else None
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        pairs: Sequence[torch.Tensor | None] = [None] * 2 * len(ctx.sources)
        if gradient is not None and ctx.sources and ctx.requests.exist():
            found = _gradients_at(ctx.sources, ctx.root, gradient, ctx.requests.sizes)
            pairs = [each for part in found for each in (part, -part)]
        return None, None, gradient, *pairs


def _root_of(result: torch.Tensor) -> Any:
    """An edge holds no memory, but older torch cannot start a backward pass from one."""
    return get_gradient_edge(result) if torch.__version__ >= "2.5" else result


def _gradients_at(
    sources: list[_SourceResult], root: Any, gradient: torch.Tensor, sizes: Sequence[int]
) -> list[Any]:
    edges = [edge for source in sources for edge in source.edges]
    with contextlib.ExitStack() as hooks:
        # What reaches one source through another is sent by that one's own link.
        for edge in edges:
            hooks.enter_context(edge.node.register_prehook(_without(edge.output_nr)))
        create_graph = torch.is_grad_enabled()
        parts = iter(torch.autograd.grad([root], edges, [gradient], True, create_graph, allow_unused=True))
    gradients = []
    for source in sources:
        values = [
            torch.zeros(shape, **source.options) if part is None else part.to(source.options["device"])
            for shape, part in zip(source.shapes, parts, strict=False)
        ]
        gradients.append(source.concatenate(ops.LeafValues(values, sizes)))
    return gradients


def _without(position: int) -> Any:
    return lambda gradients: (*gradients[:position], None, *gradients[position + 1 :])
