"""The places where the autograd engine hands tensors to Python without passing through a mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.function import BackwardCFunction, _HookMixin, _SingleLevelFunction
from torch.autograd.graph import GradientEdge

from ..gradients import in_backward, note_outputs, place_of_edge, tag_arriving, tag_leaving
from ..machine import Place, machine, name_of
from ..patching import MonkeyPatches, Original
from ..tags import place_of, tag

_INPUT_PLACES = "simulated input places"
_native_apply = vars(torch._C._FunctionBase)["apply"]


def _apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    result = _native_apply.__get__(None, cls)(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    if machine.thread.operation is not None:  # a custom operator, whose handler has yet to tag its results
        gpu, others = machine.thread.operation
        tag(outputs, gpu, except_aliases_of=others)
    with DisableTorchFunction():
        nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
        node: Any = next((node for node in nodes if getattr(node, "_forward_cls", None) is cls), None)
    if node is not None:
        note_outputs(node, _places(outputs))
        node.metadata[_INPUT_PLACES] = _places(args)
    return result


def _places(values: tuple[Any, ...]) -> list[Place]:
    return [place_of(value) if isinstance(value, Tensor) else None for value in values]


def _custom_backward(original: Original, node: Any, *arriving: Any) -> Any:
    is_boxed = len(arriving) == 1 and isinstance(arriving[0], list)
    gradients = arriving[0] if is_boxed else arriving
    tag_arriving(node, gradients)
    # The engine runs a node in the thread of its first gradient that is on a GPU.
    with machine.current(next(filter(None, _places(tuple(gradients))), None)):
        result = original(node, *arriving)
    return _checked(node, result if isinstance(result, tuple) else (result,))


def _checked(node: Any, leaving: tuple[Any, ...]) -> tuple[Any, ...]:
    checked = list(leaving)
    expected_places = node.metadata.get(_INPUT_PLACES, ())
    for index, (gradient, expected) in enumerate(zip(leaving, expected_places, strict=False)):
        if (
            isinstance(gradient, Tensor)
            and node.needs_input_grad[index]
            and place_of(gradient) is not expected
        ):
            if gradient.dim() > 0:
                raise RuntimeError(
                    f"Function {node.name()} returned an invalid gradient at index {index} - "
                    f"expected device {name_of(expected)} but got {name_of(place_of(gradient))}"
                )
            checked[index] = gradient.to(name_of(expected))
    return tuple(checked)


def _arrive_at_node(*gradients: tuple[Tensor | None, ...]) -> Place:
    """Tag a node hook's arguments: `(grad_outputs,)` for a pre-hook, else `(grad_inputs, grad_outputs)`."""
    node = torch._C._current_autograd_node()
    tag_arriving(node, gradients[-1])
    if len(gradients) == 2:
        tag_leaving(node, gradients[0])
    return place_of_edge(node)


def _run_backward(original: Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    gradients = original(outputs, *args, **kwargs)
    if gradients is not None:
        for source, gradient in zip(kwargs.get("inputs") or args[3], gradients, strict=True):
            is_edge = isinstance(source, GradientEdge)
            tag(gradient, place_of_edge(source.node, source.output_nr) if is_edge else place_of(source))
    return gradients


def _push_saved_tensors_hooks(
    original: Original, pack: Callable[..., Any], unpack: Callable[..., Any]
) -> None:
    """Kernels pack their results before we have tagged them, and with the mode off."""

    def simulated_pack(tensor: Tensor) -> tuple[Place, Any]:
        if machine.thread.operation is not None:
            gpu, others = machine.thread.operation
            tag(tensor, gpu, except_aliases_of=others)
        with machine.simulating():
            return place_of(tensor), pack(tensor)

    def simulated_unpack(packed: tuple[Place, Any]) -> Tensor:
        # A checkpoint recomputes here, in the engine's thread for the node's GPU.
        node = torch._C._current_autograd_node()
        with machine.simulating(), machine.current(packed[0] if node is None else place_of_edge(node)):
            return unpack(packed[1])

    original(simulated_pack, simulated_unpack)


def install(patches: MonkeyPatches) -> None:
    register = _HookMixin._register_hook

    # Every kind of node calls this from its `register_hook` and `register_prehook`.
    def register_node_hook(hooks: Any, hook: Callable[..., Any]) -> Any:
        is_ours = hasattr(hook, "tags_its_gradients")
        return register(hooks, hook if is_ours else in_backward(hook, _arrive_at_node))

    patches.set(_HookMixin, "_register_hook", staticmethod(register_node_hook))
    # Below `Function.apply` where torch has such a level, since modules bind it when they are imported.
    is_native = vars(torch.autograd.Function)["apply"] is _native_apply
    patches.set(torch.autograd.Function if is_native else _SingleLevelFunction, "apply", classmethod(_apply))
    for name in ("apply", "apply_boxed"):
        patches.wrap(BackwardCFunction, name, _custom_backward)
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_saved_tensors_hooks)
