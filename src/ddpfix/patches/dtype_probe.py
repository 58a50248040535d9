"""Forward iterates over parameters, and a replica lists none."""

import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from ..inspection.bytecode import decoded, names_in
from ..inspection.graph import ModelGraph
from ..replicas.replica import Replica
from ..reporting import Finding, Location, Rule
from ..torch_private.modules import FORMER_PARAMETERS, IS_REPLICA, is_lazy, mark_as_parameter, parameters_of
from .patch import Patch

RULE = Rule(
    name="dtype-probe",
    what="Forward iterates over a module's parameters, most often to learn their dtype or device.",
    why="A replica lists no parameters, so next() raises StopIteration and a loop runs zero times.",
    example="mask = mask.to(dtype=next(self.parameters()).dtype)",
    remedy="Name the weight itself, as in self.embed.weight.dtype.",
)
_PROBES = frozenset({"parameters", "named_parameters"})


def detect(graph: ModelGraph) -> Iterator[Finding]:
    for reached in graph.code:
        code = reached.function.__code__
        if not _PROBES.isdisjoint(names_in(code)) and not expects_replicas(code):
            for chain, location, is_called in decoded(code).loads:
                if is_called and chain[-1] in _PROBES:
                    yield finding(graph.model, reached.module, location)


def expects_replicas(code: CodeType) -> bool:
    """Such code, transformers 4's for one, has a fallback for a module that lists no parameters."""
    return not names_in(code).isdisjoint({FORMER_PARAMETERS, IS_REPLICA, "_named_members"})


def finding(model: nn.Module, path: str, location: Location | None) -> Finding:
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


def repair(replica: Replica) -> None:
    is_detached = replica.is_detached
    for path, original, copy in replica.modules:
        table = _Observed(functools.partial(replica.on_probe, path)) if replica.on_probe else {}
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
        held.update({"_parameters": table, IS_REPLICA: False})


class _Observed(dict[str, Any]):
    """Finds the probes that the bytecode does not show, deep in a library."""

    def __init__(self, on_probe: Callable[[], None]) -> None:
        self._on_probe = on_probe

    def items(self) -> Any:
        self._on_probe()
        return super().items()


PATCH = Patch(RULE, detect, repair)
