"""Forward calls a module that is not registered, so that nothing moves or replicates it."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..inspection.graph import ModelGraph
from ..inspection.kinds import Kind
from ..replicas.replica import Replica
from ..reporting import Finding, Reporter, Rule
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


class UnregisteredModule(Patch):
    """Copies such a module for each replica, or moves it to the rank's GPU. It stays unregistered."""

    rule = RULE

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._hooks: list[RemovableHandle] = []

    def detect(self, graph: ModelGraph) -> Iterator[Finding]:
        for index in _outermost(graph):
            node, name = graph.nodes[index], type(graph.objects[index]).__name__
            yield RULE.finding(
                node.module,
                graph.line_using(node.parent, node.key),
                problem=f"The {name} in {graph.label(index)} is not registered, "
                "so it would stay on its device.",
                action="brought to each call's device. It stays out of parameters() and state_dict().",
            )

    def on_replica(self, replica: Replica) -> None:
        bring_tensors(replica, parameters=True)

    def on_rank(self, model: nn.Module, device: torch.device) -> None:
        graph = ModelGraph(model)
        for index in _outermost(graph):
            module = graph.objects[index]
            if device.type == "cuda" and all(each.is_cuda for each in module.parameters()):
                with torch.inference_mode(False):
                    module.to(device)
            warn = functools.partial(self._warn_not_exchanged, graph.label(index))
            for parameter in module.parameters():
                if parameter.requires_grad and id(parameter) not in graph.tensor_paths:
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(warn))

    def _warn_not_exchanged(self, label: str, parameter: torch.Tensor) -> None:
        finding = RULE.finding(
            label,
            problem=f"{label} gets gradients, but it is not registered, so each rank would train its own.",
            action="its gradients are not exchanged.",
            fix="register it, as an attribute or in an nn.ModuleList, "
            "or freeze it with requires_grad_(False)",
        )
        self.reporter.add(replace(finding, patched=False))

    def teardown(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _outermost(graph: ModelGraph) -> Iterator[int]:
    for index in graph.used_holders(Kind.MODULE):
        module = graph.objects[index]
        is_nested = sum(graph.nodes[step].kind is Kind.MODULE for step in graph.ancestry(index)) > 1
        tensors = chain(module.parameters(), module.buffers())
        if not is_nested and any(id(each) not in graph.tensor_paths for each in tensors):
            yield index
