"""How one rank uses a model's parameters, as far as stock DDP would care."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from ..reporting import Location, calling_line
from ..torch_private.reducer import is_in_backward
from ..utils.hooks import HookSet
from ..utils.trees import tensors_in
from .first_uses import FirstUses
from .param_table import ParamTable

_MAX_STUDIED_CALLS = 8  # a recurrent cell may be called a thousand times on one growing graph
_CONTAINERS, _DATACLASS, _OBJECT = range(3)  # DDP sees ever less of such a result


class Usage(NamedTuple):
    """One backward pass on one rank. Parameters are indices into the inventory."""

    skipped: tuple[int, ...] = ()
    repeated: tuple[int, ...] = ()
    nested: tuple[int, ...] = ()
    outside: tuple[int, ...] = ()  # not reached from the outputs of the last forward
    changed: tuple[int, ...] = ()
    nested_line: Location | None = None
    outside_line: Location | None = None
    bypassed: bool = False
    bypass_line: Location | None = None
    defeats_search: bool = False  # DDP cannot see the outputs, or backward did not pass through them
    has_several_forwards: bool = False
    accumulates: bool = False  # there were passes under no_sync


class Observer:
    """Follows the calls between two backward passes. Graphs are searched only when asked to `study`."""

    def __init__(self, params: ParamTable) -> None:
        self._params = params
        self._trainable = self._trainable_names()
        self._accumulators: dict[str, Any] | None = None  # the nodes that stock DDP would listen to
        self._changed: set[str] = set()
        self._nested: set[str] = set()
        self._nested_line: Location | None = None
        self._bypass_line: Location | None = None
        self._first_uses = FirstUses()
        self._layer_hooks = HookSet()
        self._reached: list[tuple[frozenset[int], Location | None]] = []  # by each call, with its line
        self._shape_of_result = _CONTAINERS
        self.accumulates = False
        self.end_pass()

    def follow(self, params: ParamTable) -> None:
        """The parameters have changed."""
        self._params = params
        self._reached = []
        self._notice_changes()

    def end_pass(self) -> None:
        self.stop_watching()
        self._calls = 0
        self._is_bypassed = self.passed_through_output = False
        self._reached = []

    def stop_watching(self) -> None:
        self._layer_hooks.remove()
        self._first_uses.stop()

    def call_began(self, root: nn.Module, is_forward: bool, study: bool) -> None:
        self.stop_watching()
        self._take_baseline()
        self._calls += is_forward
        self._is_bypassed |= not is_forward
        if not is_forward:
            self.notice_bypass()
        if study and self._nested and self._nested_line is None:
            paths = {name.rpartition(".")[0] for name in self._nested}
            layers = [module for path, module in root.named_modules() if path in paths]
            self._layer_hooks.on_calls(layers, self._layer_called)

    def notice_bypass(self) -> None:
        self._bypass_line = self._bypass_line or calling_line()

    def call_ended(self, result: Any, study: bool) -> None:
        self._layer_hooks.remove()
        if not study or self._calls > _MAX_STUDIED_CALLS:
            self._reached = []
            return
        leaves, self._shape_of_result = _leaves_behind(tensors_in(result)), _shape_of(result)
        parameters = self._params.parameters
        reached = frozenset(index for index, parameter in enumerate(parameters) if id(parameter) in leaves)
        self._reached.append((reached, calling_line()))
        for index, (name, parameter) in enumerate(zip(self._params.names, parameters, strict=True)):
            if index not in reached and parameter.requires_grad and name not in self._first_uses.lines:
                self._first_uses.watch(name, parameter)

    def calls_summary(self) -> tuple[object, ...]:
        """Where this and the order of gradients are as before, so is the usage."""
        return self._calls, self._is_bypassed, self.accumulates

    def usage(self, counts: Counter[int], nested: frozenset[int], study: bool) -> Usage:
        self._take_baseline()
        if study:
            self._notice_changes()
        names = self._params.names
        self._nested.update(names[index] for index in nested)
        is_bypassed = self._is_bypassed or not self._calls
        if is_bypassed:
            self.notice_bypass()  # the line of backward, unless a better one is known
        outside, defeats_search = [], False
        if self._reached and not is_bypassed:
            outside = sorted(counts.keys() - self._reached[-1][0] - nested)
            # DDP gives what was reached but left out an empty gradient, by way of the outputs.
            can_fill_in = self.passed_through_output and self._shape_of_result == _CONTAINERS
            is_stranded = not can_fill_in and not self._reached[-1][0] <= counts.keys()
            defeats_search = is_stranded or self._shape_of_result == _OBJECT
        return Usage(
            skipped=tuple(i for i, name in enumerate(names) if i not in counts and name in self._trainable),
            repeated=tuple(sorted(index for index, count in counts.items() if count > 1)),
            nested=tuple(sorted(nested)),
            outside=tuple(outside),
            changed=tuple(
                sorted(i for i in counts if names[i] in self._changed or names[i] not in self._trainable)
            ),
            nested_line=self._nested_line if nested else None,
            outside_line=next(filter(None, map(self._line_that_uses, outside)), None),
            bypassed=is_bypassed,
            bypass_line=self._bypass_line if is_bypassed else None,
            defeats_search=defeats_search,
            has_several_forwards=self._calls > 1,
            accumulates=self.accumulates,
        )

    def _line_that_uses(self, index: int) -> Location | None:
        earlier_call = next((line for reached, line in self._reached if index in reached), None)
        return self._first_uses.lines.get(self._params.names[index], earlier_call)

    def _trainable_names(self) -> set[str]:
        pairs = zip(self._params.names, self._params.parameters, strict=True)
        return {name for name, parameter in pairs if parameter.requires_grad}

    def _current_accumulators(self) -> dict[str, Any]:
        pairs = zip(self._params.names, self._params.parameters, strict=True)
        with torch.enable_grad():
            return {
                name: get_gradient_edge(parameter).node
                for name, parameter in pairs
                if parameter.requires_grad
            }

    def _take_baseline(self) -> None:
        # Lazy layers are not yet there to be listened to, and DDP asks for a dry run first.
        if self._accumulators is None and not self._params.lazy:
            self._accumulators = self._current_accumulators()
            self._trainable |= self._accumulators.keys()

    def _notice_changes(self) -> None:
        if self._accumulators is not None:
            for name, node in self._current_accumulators().items():
                if self._accumulators.setdefault(name, node) is not node:
                    self._accumulators[name] = node
                    self._changed.add(name)

    def _layer_called(self, args: object) -> None:
        if not torch.is_grad_enabled() and not is_in_backward():
            self._nested_line = calling_line()


def _shape_of(result: Any) -> int:
    if isinstance(result, torch.Tensor) or not any(each.requires_grad for each in tensors_in(result)):
        return _CONTAINERS
    if isinstance(result, list | tuple | dict):
        return max(map(_shape_of, result.values() if isinstance(result, dict) else result))
    return _DATACLASS if is_dataclass(result) else _OBJECT


def _leaves_behind(outputs: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the leaf tensors that stock DDP's search would find."""
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen, leaves = set(nodes), set()
    for node in nodes:
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return leaves
