"""Walks an autograd graph."""

from collections.abc import Iterable, Iterator

from torch.autograd.graph import Node


def nodes_behind(starts: Iterable[Node | None]) -> Iterator[Node]:
    """The given nodes, and every node that a backward pass from them would reach, each once."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]
