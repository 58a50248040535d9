"""Reasons not to split a call that comparing its results would not show."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType

import torch
from torch import nn

from ...inspection.bytecode import decoded
from ...inspection.kinds import is_torch_or_stdlib_class, is_users
from ...replicas.writes import ABSENT, WriteKey
from ...reporting.locations import is_installed, is_torch_or_stdlib
from ...stack import CallStack
from ...torch_private.modules import BACKWARD_HOOK_TABLES, custom_function_of
from ...utils.autograd import nodes_behind
from ...utils.trees import tensors_in
from ..chunk import ChunkResult
from ..closeness import rows_agree
from .deterministic import keeps_what_it_sees
from .runner import TrialRun

_ASKING = frozenset({"register_hook", "retain_grad"})


def gradient_hook(model: nn.Module) -> str | None:
    for path, module in model.named_modules():
        hooks = (hook for table in BACKWARD_HOOK_TABLES for hook in vars(module)[table].values())
        if path and any(map(keeps_what_it_sees, hooks)):
            return f"a backward hook on {path} would see one chunk's gradient at a time"
    return None


def changes_hooks(whole: ChunkResult) -> bool:
    """A hook that removes itself initialises something, and has to see the whole batch."""
    writes = (write for write in whole.writes.values() if type(write.holder) is OrderedDict)
    return any(type(write.key) is int and write.value is ABSENT and callable(write.old) for write in writes)


def has_nan(whole: ChunkResult) -> bool:
    return any(each.requires_grad and each.detach().sum().isnan() for each in tensors_in(whole.result))


def cuts_sequences(whole: TrialRun, chunks: Sequence[TrialRun]) -> bool:
    """Early in training, a mean loss hardly shows that each sequence was cut in two."""
    for shape, *parts in zip(*(run.mode.sequences for run in (whole, *chunks)), strict=False):
        if (
            all(part.batch == shape.batch > 1 for part in parts)
            and sum(part.length for part in parts) == shape.length
        ):
            return True
    return False


def changes_scores(whole: TrialRun, chunks: Sequence[TrialRun], tolerance: float) -> bool:
    """A wrong split may leave a few predicted classes as they are, and only their scores show it."""
    if any(each.is_floating_point() and each.dim() > 1 for each in tensors_in(whole.chunk.result)):
        return False
    last = [run.mode.scores[-1] if run.mode.scores else None for run in (whole, *chunks)]
    return rows_agree(last[1:], last[0], tolerance) is False


def caller_asks_for_gradients(caller: CallStack) -> bool:
    """Whether the user's code that is calling takes the gradient of some tensor, or hooks one."""
    for frame in caller:
        file = frame.code.co_filename
        if not is_torch_or_stdlib(file) and not is_installed(file):
            asks, called = _read(frame.code)
            helpers = (each for name in called if type(each := frame.globals.get(name)) is FunctionType)
            if asks or any(is_users(each) and _read(each.__code__)[0] for each in helpers):
                return True
    return False


@lru_cache(1024)
def _read(code: CodeType) -> tuple[bool, frozenset[str]]:
    """Whether the code asks for a gradient, and the variables that it uses."""
    if code.co_name == "<module>":  # without the functions and classes that it only defines
        code = code.replace(
            co_consts=tuple(None if type(each) is CodeType else each for each in code.co_consts)
        )
    chains = [load.chain for load in decoded(code).loads]
    asks = any(
        chain[-1] in _ASKING or chain == ("grad",) or chain[-2:] == ("autograd", "grad") for chain in chains
    )
    return asks, frozenset(chain[0] for chain in chains if len(chain) == 1)


def has_result_upstream_of_another(whole: ChunkResult, batch: int) -> bool:
    """Whether one result is computed from another. The gathered copy of that one is outside the graph."""
    written = (each for write in whole.writes.values() for each in tensors_in(write.value))
    results = [*tensors_in(whole.result), *(each for each in written if each.shape[:1] == (batch,))]
    ends = {each.grad_fn for each in results if each.grad_fn is not None}
    return not ends.isdisjoint(nodes_behind(node for end in ends for node, _ in end.next_functions))


def writes_shared_memory(whole: ChunkResult) -> bool:
    """Each of two views would get a copy of its own, and miss what forward writes to the other."""
    written = [write.holder for write in whole.writes.values() if write.key is WriteKey.VALUES]
    held = {id(each): each for each in whole.originals.values() if written and isinstance(each, torch.Tensor)}
    owners = Counter(_memory_of(each) for each in held.values())
    return any(owners[_memory_of(each)] > 1 for each in written if _memory_of(each) and id(each) in held)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def has_own_backward(whole: TrialRun) -> bool:
    """Whether the user or a third party decided what some gradient is."""
    nodes = nodes_behind(each.grad_fn for each in tensors_in(whole.chunk.result))
    functions = set(filter(None, map(custom_function_of, nodes)))
    return whole.mode.has_hooked_a_tensor or not all(map(is_torch_or_stdlib_class, functions))
