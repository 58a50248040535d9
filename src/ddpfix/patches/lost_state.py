"""Forward writes on a replica, which is thrown away."""

import re
from collections import OrderedDict
from collections.abc import Iterator

from torch import nn

from ..inspection.bytecode import decoded
from ..inspection.graph import ModelGraph
from ..inspection.kinds import is_users
from ..replicas.replica import Isolated, Replica
from ..replicas.writes import ARGUMENT_PREFIX, TrackedTensor
from ..reporting import Finding, Location, Rule
from ..torch_private.modules import (
    FORWARD_HOOK_TABLES,
    HOOK_OPTION_TABLES,
    STATISTICS,
    STATISTICS_LAYER,
    buffers_of,
    is_lazy,
    parameters_of,
)
from .patch import Patch

RULE = Rule(
    name="lost-state",
    what="Forward writes an attribute, a container, a buffer or a weight.",
    why="Under DataParallel the write lands on a replica that is thrown away, or the replicas race for it.",
    example="self.calls += 1",
    remedy="Return the value from forward, or make the change outside forward.",
)


class LostState(Patch):
    """Tracks what each replica writes, so that the engine can gather it and write it to the model."""

    rule = RULE
    is_for_replicas = True

    def detect(self, graph: ModelGraph) -> Iterator[Finding]:
        for function, module, instance in graph.code:
            code = function.__code__
            if isinstance(instance, nn.Module) and code.co_argcount and is_users(function):
                for statement in decoded(code).statements:
                    if statement.stored_attribute and statement.receiver == code.co_varnames[0]:
                        yield _finding(module, statement.stored_attribute, statement.location)

    def on_replica(self, replica: Replica) -> None:
        """Give the replica tables and tensors that it can write without touching the original."""
        is_isolated = isinstance(replica.role, Isolated)
        # The options are keyed by each hook's unique id, so only a trial would leave anything in them.
        tables = FORWARD_HOOK_TABLES + (HOOK_OPTION_TABLES if is_isolated else ())
        for _, _, copy in replica.modules:
            held = vars(copy)
            for table in tables:
                held[table] = held[table].copy() if held[table] else OrderedDict()
        tracked = list(_tracked_tensors(replica))
        if not is_isolated:
            # The first replica shares the model's memory, so it needs its own copy of what may be written.
            likely = (
                each
                for each in tracked
                if each.baseline is not None or type(each.original) is not nn.Parameter
            )
            shared = (each for each in likely if each.original.device == replica.device)
            private = {id(each.original): each.copy.clone() for each in shared}
            replica.replace_tensors(private)
            tracked = [
                each._replace(copy=private[key]) if (key := id(each.original)) in private else each
                for each in tracked
            ]
        replica.tracker.add_tensors(tracked)

    def on_write(self, model: nn.Module, path: str) -> None:
        if path.startswith(ARGUMENT_PREFIX):
            return
        graph = ModelGraph(model)
        module = max((name for name, _ in model.named_modules() if path.startswith(name)), key=len)
        names = re.findall(r"[A-Za-z_]\w*", path.removeprefix(module))
        loads = (graph.line_loading(name, module) for name in names)
        line = graph.line_storing(names[-1] if names else "") or next(filter(None, loads), None)
        self.reporter.add(_finding(module, path, line))


def _finding(module: str, name: str, location: Location | None) -> Finding:
    return RULE.finding(
        module,
        location,
        problem=f"Under DataParallel the write to `{name}` would be lost, or made from part of the batch.",
        action="the replicas' values are joined and written to the model.",
    )


def _tracked_tensors(replica: Replica) -> Iterator[TrackedTensor]:
    seen, role, suspected = set(), replica.role, replica.plan.compared_names
    is_isolated = isinstance(role, Isolated)
    initial_values = role.initial_values if isinstance(role, Isolated) else {}
    for path, original, _ in replica.modules:
        if not (tensors := [*parameters_of(original).items(), *buffers_of(original).items()]):
            continue
        # The first replica's statistics are the model's, as under stock DataParallel.
        shared = STATISTICS if isinstance(original, STATISTICS_LAYER) else ()
        is_repacked = isinstance(original, nn.RNNBase)  # cuDNN moves its weights into one block
        for name, tensor in tensors:
            if (
                tensor is None
                or name in shared
                or (key := id(tensor)) in seen
                or (is_isolated and is_lazy(tensor))
            ):
                continue
            seen.add(key)
            label = f"{path}.{name}" if path else name
            is_compared = label in role.written or name in suspected
            baseline = initial_values.get(key, tensor) if is_compared else None
            yield TrackedTensor(label, tensor, replica.copies[key], baseline, is_repacked)
