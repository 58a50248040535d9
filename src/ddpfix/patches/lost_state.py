"""Forward writes on a replica, which is thrown away."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

import torch
from torch import nn

from ..inspection.bytecode import decoded
from ..inspection.kinds import is_users
from ..inspection.survey import Survey
from ..replicas.replica import Replica
from ..replicas.writes import Watched
from ..reporting import Finding, Location, Rule
from ..torch_private.modules import (
    FORWARD_HOOK_TABLES,
    HOOK_OPTION_TABLES,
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


def detect(survey: Survey) -> Iterator[Finding]:
    for function, module, instance in survey.code:
        code = function.__code__
        if isinstance(instance, nn.Module) and code.co_argcount and is_users(function):
            for statement in decoded(code).statements:
                if statement.stored_attribute and code.co_varnames[0] in statement.names:
                    yield finding(module, statement.stored_attribute, statement.location)


def finding(module: str, name: str, location: Location | None) -> Finding:
    return RULE.finding(
        module,
        location,
        problem=f"Under DataParallel the write to `{name}` would be lost, or made from part of the batch.",
        action="the replicas' values are joined and written to the model.",
    )


def repair(replica: Replica) -> None:
    """Give the replica tables and tensors that it can write without touching the original."""
    compared_names = replica.plan.compared_names
    # The options are keyed by each hook's unique id, so only a trial would leave anything in them.
    tables = FORWARD_HOOK_TABLES + (HOOK_OPTION_TABLES if replica.written is None else ())
    private: dict[int, torch.Tensor] = {}
    watched: dict[int, tuple[str, torch.Tensor, bool]] = {}
    for path, original, copy in replica.modules:
        held = vars(copy)
        for table in tables:
            held[table] = held[table].copy() if held[table] else OrderedDict()
        if isinstance(original, STATISTICS_LAYER):
            continue  # the first replica's statistics are the model's, as under stock DataParallel
        for name, tensor in chain(parameters_of(original).items(), buffers_of(original).items()):
            if tensor is None or id(tensor) in watched or (replica.written is None and is_lazy(tensor)):
                continue
            label = f"{path}.{name}" if path else name
            is_compared = replica.written is None or label in replica.written or name in compared_names
            may_be_written = is_compared or type(tensor) is not nn.Parameter
            if may_be_written and replica.written is not None and tensor.device == replica.device:
                private[id(tensor)] = replica.copies[id(tensor)].clone()
            watched[id(tensor)] = label, tensor, is_compared
    replica.replace_tensors(private)
    replica.watch.add_tensors(
        [
            Watched(
                label,
                tensor,
                replica.copies[key],
                replica.baselines.get(key, tensor) if is_compared else None,
            )
            for key, (label, tensor, is_compared) in watched.items()
        ]
    )


def watch_modules(replica: Replica) -> None:
    """The last step before forward, so that the repairs themselves do not count as writes."""
    watch = replica.watch
    watch.originals.update(zip(map(id, replica.copies.values()), replica.originals.values(), strict=True))
    watch.add_modules(replica.modules)


PATCH = Patch(RULE, detect, repair)
