"""A tensor stays on the CPU, or on the first GPU.

A tensor that the model holds is copied for each replica. One that forward makes is moved by the device
guard, which runs only where `classes_to_guard` or an earlier call says that it is needed.
"""

from collections.abc import Iterator
from types import FunctionType

import torch
from torch import nn

from ..device_guard.guard import Mismatch
from ..inspection.bytecode import Statement, decoded, names_in, strings_in
from ..inspection.graph import ModelGraph, class_of, name_of
from ..inspection.kinds import GPU_NAME, Kind, is_library_class, is_users
from ..replicas.replica import Replica
from ..replicas.tensor_copies import MAX_KEPT_ELEMENTS
from ..replicas.writes import TrackedTensor
from ..reporting import Finding, Location, Rule
from ..torch_private.modules import is_lazy, mark_as_parameter
from .patch import Patch

RULE = Rule(
    name="stray-tensor",
    what="Forward uses a tensor that is on the CPU or on a fixed GPU, whichever device the input is on.",
    why="An operation that meets tensors on two devices raises.",
    example="positions = torch.arange(x.size(1))",
    remedy="Make it with device=x.device, or hold it with register_buffer(..., persistent=False).",
)
_ACTION = "brought to the input's device."
_FACTORIES = frozenset(
    """
    arange as_tensor bartlett_window blackman_window empty eye from_numpy full hamming_window hann_window
    linspace logspace normal ones rand randint randn randperm tensor tril_indices triu_indices zeros
    BoolTensor ByteTensor DoubleTensor FloatTensor HalfTensor IntTensor LongTensor Tensor
    """.split()
)
_PLACING = frozenset({"cuda", "to", "type_as"})
_SAYING_WHERE = _PLACING | {"cpu", "item", "numpy", "tolist"}


class StrayTensor(Patch):
    """Copies the tensors that the model holds to each replica, and lets the guard move the rest."""

    rule = RULE
    repairs = frozenset({Mismatch.Cause.OTHER_DEVICE, Mismatch.Cause.NAMED_GPU, Mismatch.Cause.NEEDS_CPU})

    def detect(self, graph: ModelGraph) -> Iterator[Finding]:
        for index in graph.used_holders(Kind.TENSOR, Kind.DEVICE):
            node, value = graph.nodes[index], graph.objects[index]
            line = graph.line_using(node.parent, node.key)
            if line is None or any(graph.nodes[step].kind is Kind.MODULE for step in graph.ancestry(index)):
                continue
            if node.kind is Kind.DEVICE and torch.device(value).index is not None:
                yield _finding(node.module, line, torch.device(value), is_hard_coded=True)
            elif node.kind is Kind.TENSOR and _is_left_behind(graph, index, line):
                yield _finding(node.module, line, value.device)
        for function, module, _ in graph.code:
            if any(map(GPU_NAME.fullmatch, strings_in(function.__code__))):
                for statement in decoded(function.__code__).statements:
                    for name in filter(GPU_NAME.fullmatch, statement.strings):
                        yield _finding(module, statement.location, torch.device(name), is_hard_coded=True)

    def classes_to_guard(self, graph: ModelGraph, is_replicated: bool) -> set[str]:
        # These are no finding, since work may be on the CPU on purpose.
        paths, may_be_shared = set(), False
        for index in graph.used_holders(Kind.TENSOR, Kind.DEVICE):
            value = graph.objects[index]
            is_on_cpu = isinstance(value, torch.Tensor) and not value.is_cuda
            if value.dim() > 0 if is_on_cpu else not is_replicated:
                paths.add(graph.nodes[index].module)
                may_be_shared |= graph.nodes[next(graph.ancestry(index))].key[0] != "attribute"
        for reached in filter(lambda reached: _may_misplace(reached.function), graph.code):
            paths.add(reached.module)
            may_be_shared |= reached.instance is None or reached.function.__name__ not in vars(
                class_of(reached.instance)
            )
        # A global, a helper or a base class is found once, however many modules use it.
        return {
            type(module).__qualname__
            for path, module in graph.model.named_modules()
            if path in paths or (may_be_shared and not is_library_class(class_of(module)))
        }

    def on_replica(self, replica: Replica) -> None:
        bring_tensors(replica, parameters=False)
        for index in replica.plan.copied:
            if replica.plan.nodes[index].kind is Kind.DEVICE:
                named = replica.objects[index]
                replica.substitutes[id(named)] = str(replica.device) if type(named) is str else replica.device

    def on_mismatch(self, mismatch: Mismatch, module: str, location: Location | None) -> None:
        if mismatch.cause is Mismatch.Cause.NEEDS_CPU:
            problem = "This takes its tensor on the CPU only, and would raise for one on a GPU."
            action, fix = "brought to the CPU.", "call .cpu() on it"
            self.reporter.add(RULE.finding(module, location, problem=problem, action=action, fix=fix))
        else:
            is_hard_coded = mismatch.cause is Mismatch.Cause.NAMED_GPU
            self.reporter.add(_finding(module, location, mismatch.device, is_hard_coded))


def _is_left_behind(graph: ModelGraph, index: int, line: Location) -> bool:
    """Whether no use of the tensor says where it belongs. CPU scalars and indices are fine anywhere."""
    tensor = graph.objects[index]
    if not tensor.is_cuda and (tensor.dim() == 0 or not tensor.is_floating_point()):
        return False
    names = {name for step in graph.ancestry(index) if (name := name_of(graph.nodes[step].key))}
    codes = (reached.function.__code__ for reached in graph.code)
    return not any(
        statement.stored_attribute in names
        or (not names.isdisjoint(statement.names) and not _SAYING_WHERE.isdisjoint(statement.names))
        for code in codes
        if code.co_filename == line.file
        for statement in decoded(code).statements
    )


def _finding(
    module: str, location: Location | None, device: torch.device, is_hard_coded: bool = False
) -> Finding:
    if is_hard_coded:
        problem = f"This names {device}, and would raise in a replica or a rank on any other GPU."
        return RULE.finding(module, location, problem=problem, action=_ACTION, fix="use the input's x.device")
    problem = f"A tensor stays on {device}, so this would raise for an input on any other device."
    return RULE.finding(module, location, problem=problem, action=_ACTION)


def _may_misplace(function: FunctionType) -> bool:
    code = function.__code__
    if any(map(GPU_NAME.fullmatch, strings_in(code))):
        return True
    if not is_users(function):  # libraries make many CPU tensors on purpose
        return False
    if "cuda" in names_in(code) or "cuda" in strings_in(code):
        return True
    return any(map(_makes_one_without_device, decoded(code).statements))


def _makes_one_without_device(statement: Statement) -> bool:
    made = sum(name in _FACTORIES for name in statement.names) - statement.names.count("isinstance")
    return made > statement.strings.count("device") + sum(name in _PLACING for name in statement.names)


def bring_tensors(replica: Replica, *, parameters: bool) -> None:
    """Give the replica its own copies of unregistered tensors. Those on the CPU stay there."""
    for index in replica.plan.copied:
        tensor = replica.objects[index]
        if replica.plan.nodes[index].kind is not Kind.TENSOR or id(tensor) in replica.copies:
            continue
        is_worth_copying = tensor.is_cuda or (
            tensor.device.type == "cpu" and tensor.numel() <= MAX_KEPT_ELEMENTS
        )
        if isinstance(tensor, nn.Parameter) != parameters or not is_worth_copying or is_lazy(tensor):
            continue
        copy = replica.own_copy(tensor, replica.device if tensor.is_cuda else tensor.device)
        if parameters:
            mark_as_parameter(copy)
        replica.substitutes[id(tensor)] = copy
        replica.tracker.originals[id(copy)] = tensor
        label = replica.plan.labels[index]
        is_compared = label in replica.role.written or label.rpartition(".")[2] in replica.plan.compared_names
        replica.tracker.add_tensors([TrackedTensor(label, tensor, copy, tensor if is_compared else None)])
