"""Which GPU a gradient is on.

The autograd engine computes in C++, where no mode sees it, so its gradients get their tags at the
places where Python receives them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .machine import Place, machine
from .tags import place_of, tag

_OUTPUT_PLACES = "simulated output places"


def note_outputs(node: Any, places: Sequence[Place]) -> None:
    """Record the places of a node's outputs, where they may differ from those of its inputs."""
    node.metadata[_OUTPUT_PLACES] = places


def place_of_edge(node: Any, output: int = 0) -> Place:
    """Where the gradient for one output of `node` belongs.

    Recording that for each operation would slow every forward. Unless noted otherwise, a node is
    where its first input is, so follow those back to a leaf or a note.
    """
    passed = []
    place = None
    while node is not None:
        if hasattr(node, "variable") and type(node).__name__ == "AccumulateGrad":
            place = place_of(node.variable)
            break
        if places := node.metadata.get(_OUTPUT_PLACES):
            place = places[min(output, len(places) - 1)]
            break
        passed.append(node)
        node, output = next((edge for edge in node.next_functions if edge[0] is not None), (None, 0))
    for node in passed:
        note_outputs(node, [place])
    return place


def tag_arriving(node: Node, gradients: Sequence[Tensor | None]) -> None:
    """Tag the gradients of the node's outputs, which backward passes to it."""
    for output, gradient in enumerate(gradients):
        tag(gradient, place_of_edge(node, output))


def tag_leaving(node: Node, gradients: Sequence[Tensor | None]) -> None:
    """Tag the gradients of the node's inputs, which it has computed."""
    for edge, gradient in zip(node.next_functions, gradients, strict=False):
        tag(gradient, place_of_edge(*edge))


def in_backward(hook: Callable[..., Any], arrive: Callable[..., Place]) -> Callable[..., Any]:
    """Wrap a hook: `arrive` tags its arguments and names the GPU that the engine would make current."""

    @functools.wraps(hook)
    def simulated_hook(*args: Any) -> Any:
        with machine.current(arrive(*args)):
            return hook(*args)

    return simulated_hook
