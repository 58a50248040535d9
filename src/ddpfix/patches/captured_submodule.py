"""A replica reaches the original's modules or weights through a reference that torch does not copy."""

from collections.abc import Iterator

import torch
from torch import nn

from ..device_guard.guard import Mismatch
from ..inspection.edges import Key
from ..inspection.graph import ModelGraph, class_of
from ..inspection.kinds import Kind, is_library_class
from ..replicas.replica import Replica
from ..reporting import Finding, Location, Rule
from ..torch_private.modules import FORWARD_HOOK_TABLES, buffers_of, parameters_of
from .patch import Patch

RULE = Rule(
    name="captured-submodule",
    what="Forward reaches a part of the model through a global, a closure, a bound method, a partial, "
    "a hook, a container or a helper object.",
    why="Each replica would compute with the original's weights, which are on the first GPU.",
    example="embedded = pretrained.get_input_embeddings()(ids)  # a global, also held as self.inner",
    remedy="Reach it from forward's own self, through registered attributes.",
)
_ACTION = "rebound to each replica's own copy."
_ROUTES = {
    Kind.CELL: "a closure",
    Kind.METHOD: "a bound method",
    Kind.PARTIAL: "a partial",
    Kind.OBJECT: "a helper object",
    Kind.WEAK: "a weak reference",
    Kind.CLASS: "a class attribute",
    Kind.MODULE: "a plain attribute",
}


class CapturedSubmodule(Patch):
    """Redirects such references to the replica. The guard covers the routes that only a run shows."""

    rule = RULE
    is_for_replicas = True
    repairs = frozenset({Mismatch.Cause.ORIGINAL_WEIGHT})

    def detect(self, graph: ModelGraph) -> Iterator[Finding]:
        for index, node in enumerate(graph.nodes):
            for key, child in node.edges.items():
                if graph.nodes[child].is_registered and key[0] != "child":
                    keys = [*(graph.nodes[step].key for step in graph.ancestry(index)), key]
                    is_harmless = _is_torchs_own(graph.objects[index]) or _is_stateless(graph.objects[child])
                    if all(map(graph.is_used, keys)) and not is_harmless:
                        yield _captured(graph, index, child, keys)

    def on_replica(self, replica: Replica) -> None:
        replica.substitutes.update(replica.copies)
        replica.operand_substitutes = replica.copies

    def on_mismatch(self, mismatch: Mismatch, module: str, location: Location | None) -> None:
        action = "each replica's own weights are put in as it runs."
        self.reporter.add(RULE.finding(module, location, action=action))


def _is_torchs_own(holder: object) -> bool:
    """A lazy layer's hook, which is gone after the first call."""
    code = getattr(getattr(holder, "__func__", None), "__code__", None)
    return code is not None and code.co_filename == nn.modules.lazy.__file__


def _is_stateless(part: object) -> bool:
    """A library's activation or dropout, whose original computes just what its replica does."""
    return isinstance(part, nn.Module) and all(
        is_library_class(class_of(each))
        and not parameters_of(each)
        and not buffers_of(each)
        and not any(isinstance(value, torch.Tensor) for value in vars(each).values())
        for each in part.modules()
    )


def _captured(graph: ModelGraph, index: int, child: int, keys: list[Key]) -> Finding:
    node = graph.nodes[index]
    path = graph.tensor_paths.get(id(graph.objects[child]), graph.nodes[child].module)
    if any(name in FORWARD_HOOK_TABLES for _, name in keys):
        route = "a hook"
    elif node.kind is Kind.FUNCTION:
        route = f"the global `{keys[-1][1]}`" if keys[-1][0] == "global" else "a default argument"
    else:
        route = _ROUTES.get(node.kind, "a container")
    inside = f"{node.module}." if node.module else ""
    if path == node.module:
        fix = "call a method on forward's own self, and store no closure or bound method that holds it"
    elif path.startswith(inside):
        fix = f"use self.{path.removeprefix(inside)} in place of {route}"
    else:
        fix = f"pass {path or 'what it needs'} as an argument, or register it on this module"
    return RULE.finding(
        node.module,
        graph.line_using(index, keys[-1]),
        problem=f"Through {route}, each replica would use the original {path or 'model'} on the first GPU.",
        action=_ACTION,
        fix=fix,
    )
