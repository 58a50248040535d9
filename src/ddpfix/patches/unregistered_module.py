"""Forward calls a module that is not registered, so that nothing moves or replicates it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from ..inspection.graph import ModelGraph
from ..inspection.kinds import Kind
from ..replicas.replica import Replica
from ..reporting import Finding, Rule
from .patch import Patch
from .stray_tensor import bring_tensors

RULE = Rule(
    name="unregistered-module",
    what="Forward uses a module with weights that is not among the model's children.",
    why="It is neither moved nor replicated with the model, and it is not in parameters() or state_dict().",
    example="self.teacher = [teacher]",
    remedy="Register it, as an attribute or in an nn.ModuleList, if it should be trained and saved. "
    "If not, move it to the input's device in forward.",
)


def outermost(graph: ModelGraph) -> Iterator[int]:
    for index in graph.used_holders(Kind.MODULE):
        module = graph.objects[index]
        is_nested = sum(graph.nodes[step].kind is Kind.MODULE for step in graph.ancestry(index)) > 1
        tensors = chain(module.parameters(), module.buffers())
        if not is_nested and any(id(each) not in graph.tensor_paths for each in tensors):
            yield index


def detect(graph: ModelGraph) -> Iterator[Finding]:
    for index in outermost(graph):
        node, name = graph.nodes[index], type(graph.objects[index]).__name__
        yield RULE.finding(
            node.module,
            graph.line_using(node.parent, node.key),
            problem=f"The {name} in {graph.label(index)} is not registered, so it would stay on its device.",
            action="brought to each call's device. It stays out of parameters() and state_dict().",
        )


def not_exchanged(label: str) -> Finding:
    """For one that turns out to be trained under DDP."""
    found = RULE.finding(
        label,
        problem=f"{label} gets gradients, but it is not registered, so each rank would train its own.",
        action="its gradients are not exchanged.",
        fix="register it, as an attribute or in an nn.ModuleList, or freeze it with requires_grad_(False)",
    )
    return replace(found, patched=False)


def repair(replica: Replica) -> None:
    bring_tensors(replica, parameters=True)


PATCH = Patch(RULE, detect, repair)
