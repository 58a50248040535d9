"""Reasons not to split a call that comparing its results would not show."""

from collections import Counter, OrderedDict
from itertools import chain

import torch

from ...inspection.graph import name_of
from ...inspection.kinds import Kind, is_torch_or_stdlib_class
from ...replicas.plan import LocatedModel
from ...replicas.writes import ABSENT, WriteKey
from ...torch_private.modules import BACKWARD_HOOK_TABLES, custom_function_of
from ...utils.autograd import nodes_behind
from ...utils.trees import tensors_in
from ..chunk import ChunkResult
from ..signature import held_lock
from .deterministic import keeps_what_it_sees
from .runner import TrialRun


def before_running(located: LocatedModel) -> str | None:
    """What shows in the model itself."""
    model, plan = located.model, located.plan
    for path, module in model.named_modules():
        hooks = (hook for table in BACKWARD_HOOK_TABLES for hook in vars(module)[table].values())
        if path and any(map(keeps_what_it_sees, hooks)):
            return f"a backward hook on {path} would see one chunk's gradient at a time"
    for name, parameter in model.named_parameters():
        if parameter.layout is not torch.strided:
            return f"{name} is sparse, and torch cannot replicate it"
    if (lock := held_lock(located)) is not None:
        return f"the caller holds the lock `{lock}`, which the replicas' threads could never take"
    ids = set(map(id, chain(model.modules(), model.parameters())))
    for node, held in zip(plan.nodes, located.objects, strict=True):
        is_table = node.kind in (Kind.DICT, Kind.SET) and node.is_expanded
        if (
            is_table
            and name_of(node.key) in plan.read_names
            and not ids.isdisjoint(key for key in list(held) if type(key) is int)
        ):
            return f"{name_of(node.key)} is keyed by id(), which is not the same in a replica"
    return None


def changes_hooks(whole: ChunkResult) -> bool:
    """A hook that removes itself initialises something, and has to see the whole batch."""
    writes = (write for write in whole.writes.values() if type(write.holder) is OrderedDict)
    return any(type(write.key) is int and write.value is ABSENT and callable(write.old) for write in writes)


def has_nan(whole: ChunkResult) -> bool:
    return any(each.requires_grad and each.detach().sum().isnan() for each in tensors_in(whole.result))


def writes_shared_memory(whole: ChunkResult) -> bool:
    """Each of two views would get a copy of its own, and miss what forward writes to the other."""
    written = [write.holder for write in whole.writes.values() if write.key is WriteKey.VALUES]
    held = {id(each): each for each in whole.originals.values() if written and isinstance(each, torch.Tensor)}
    owners = Counter(_memory_of(each) for each in held.values())
    return any(owners[_memory_of(each)] > 1 for each in written if _memory_of(each) and id(each) in held)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def has_own_backward(whole: TrialRun) -> bool:
    """Whether the user or a third party decides some gradient, so that equal results prove nothing."""
    nodes = nodes_behind(each.grad_fn for each in tensors_in(whole.chunk.result))
    functions = set(filter(None, map(custom_function_of, nodes)))
    return whole.mode.changes_gradients or not all(map(is_torch_or_stdlib_class, functions))
