"""Forward iterates over parameters, and a replica lists none."""

import functools
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from ..device_guard.guard import running_module
from ..inspection.bytecode import decoded, names_in
from ..inspection.graph import ModelGraph
from ..replicas.replica import Replica
from ..reporting import Finding, Location, Reporter, Rule, calling_line
from ..reporting.locations import is_torch_or_stdlib
from ..stack import CallStack
from ..torch_private.modules import (
    FORMER_PARAMETERS,
    IS_REPLICA,
    NAMED_MEMBERS,
    PARAMETERS,
    is_lazy,
    mark_as_parameter,
    parameters_of,
)
from .patch import Patch

RULE = Rule(
    name="dtype-probe",
    what="Forward iterates over a module's parameters, most often to learn their dtype or device.",
    why="A replica lists no parameters, so next() raises StopIteration and a loop runs zero times.",
    example="mask = mask.to(dtype=next(self.parameters()).dtype)",
    remedy="Name the weight itself, as in self.embed.weight.dtype.",
)
_PROBES = frozenset({"parameters", "named_parameters"})


class DtypeProbe(Patch):
    """Lists a replica's weights as its parameters, as the model's are."""

    rule = RULE
    is_for_replicas = True

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._lines_seen: set[Location | None] = set()

    def detect(self, graph: ModelGraph) -> Iterator[Finding]:
        for reached in graph.code:
            code = reached.function.__code__
            if not _PROBES.isdisjoint(names_in(code)) and not _expects_replicas(code):
                for chain, location, is_called in decoded(code).loads:
                    if is_called and chain[-1] in _PROBES:
                        yield _finding(graph.model, reached.module, location)

    def on_replica(self, replica: Replica) -> None:
        is_detached = replica.role.is_detached
        on_probe = functools.partial(self._on_probe, weakref.ref(replica.root))
        for path, original, copy in replica.modules:
            table = _ObservedTable(functools.partial(on_probe, path)) if replica.role.is_observed else {}
            held = vars(copy)
            for name, parameter in parameters_of(original).items():
                tensor = table[name] = held[FORMER_PARAMETERS].get(name)
                held.pop(name, None)
                if tensor is not None and tensor is not parameter and not (is_detached and is_lazy(tensor)):
                    vars(tensor).update(vars(parameter))  # tags such as `no_weight_decay`
                    mark_as_parameter(tensor)
                    # Under no_grad torch detaches the copies, and a probe may filter on this.
                    if is_detached and parameter.requires_grad and not tensor.is_inference():
                        tensor.requires_grad_()
            # Code that knows stock replicas would look for the weights among the plain attributes.
            held.update({PARAMETERS: table, IS_REPLICA: False})

    def _on_probe(self, root_ref: "weakref.ref[nn.Module]", path: str) -> None:
        line, root, stack = calling_line(), root_ref(), CallStack()
        if line in self._lines_seen or root is None or running_module(root, stack) is None:
            return
        self._lines_seen.add(line)
        prober = next((each.code for each in stack if not is_torch_or_stdlib(each.code.co_filename)), None)
        if prober is None or not _expects_replicas(prober):
            self.reporter.add(_finding(root, path, line))


def _expects_replicas(code: CodeType) -> bool:
    """Such code, transformers 4's for one, has a fallback for a module that lists no parameters."""
    return not names_in(code).isdisjoint({FORMER_PARAMETERS, IS_REPLICA, NAMED_MEMBERS})


def _finding(model: nn.Module, path: str, location: Location | None) -> Finding:
    source = location.source if location else ""
    name, weight = next(model.get_submodule(path).named_parameters(), (None, None))
    action = "answered by each replica's own weights"
    if weight is None:
        return RULE.finding(path, location, action=f"{action}.")
    weight_path = "self" + "".join(
        f"[{part}]" if part.isdigit() else f".{part}" for part in str(name).split(".")
    )
    asked = "dtype" if "dtype" in source else "device" if "device" in source else None
    is_next = "next(" in source
    return RULE.finding(
        path,
        location,
        problem="A replica lists no parameters, so this raises StopIteration." if is_next else None,
        action=f"{action} (now {weight.dtype}).",
        fix=f"{weight_path}.{asked}" if asked else f"name the weights themselves, such as {weight_path}",
    )


class _ObservedTable(dict[str, Any]):
    """A module's table of parameters that reports each loop over it, which the bytecode may not show."""

    def __init__(self, on_probe: Callable[[], None]) -> None:
        self._on_probe = on_probe

    def items(self) -> Any:
        self._on_probe()
        return super().items()
