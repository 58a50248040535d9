"""How one rank uses a model's parameters, as far as stock DDP would care. This is only for the report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import is_dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from ..reporting import Location, calling_line
from ..torch_private.modules import outside_transforms
from ..torch_private.reducer import is_in_backward
from ..utils.autograd import nodes_behind
from ..utils.devices import is_capturing
from ..utils.hooks import HookSet
from ..utils.trees import tensors_in
from .first_uses import FirstUses, TensorWatcher
from .param_table import ParamTable
from .ready_tracker import ReadyTracker

_MAX_SEARCHED_CALLS = 8  # a recurrent cell may be called a thousand times on one growing graph


class _OutputKind(IntEnum):
    """What holds the tensors that forward returns. The higher, the less stock DDP can do with it."""

    CONTAINERS = 0  # tuples, lists and dicts: DDP finds the tensors, and can route backward through them
    DATACLASS = 1  # DDP only finds the tensors
    OBJECT = 2  # DDP does not find them


class _SearchedCall(NamedTuple):
    """A call whose graph was searched, as `find_unused_parameters=True` would search it."""

    reached: frozenset[int]  # the indices of the parameters that its outputs depend on
    line: Location | None


class Usage(NamedTuple):
    """One backward pass on one rank. Parameters are indices into the `ParamTable`."""

    skipped: tuple[int, ...] = ()  # got no gradient
    repeated: tuple[int, ...] = ()  # got several
    nested: tuple[int, ...] = ()  # got one in a nested pass
    outside: tuple[int, ...] = ()  # not reached from the outputs of the last forward
    changed: tuple[int, ...] = ()  # unfrozen, cast, replaced or added since the first call
    nested_line: Location | None = None
    outside_line: Location | None = None
    bypassed: bool = False  # the pass had no forward of its own
    bypass_line: Location | None = None
    defeats_search: bool = False  # DDP cannot see the outputs, or backward did not pass through them
    has_several_forwards: bool = False
    accumulates: bool = False  # there were passes under no_sync


class UsageTracker:
    """Follows one model's calls from one backward pass to the next, and describes them as a `Usage`.

    What costs time, such as a search of the autograd graph, is done only on check steps.
    """

    def __init__(self, params: ParamTable, watcher: TensorWatcher) -> None:
        self._params = params
        self._trainable = self._trainable_names()
        self._accumulators: dict[str, Node] | None = None  # the nodes that stock DDP would have hooked
        self._changed: set[str] = set()
        self._nested: set[str] = set()
        self._nested_line: Location | None = None
        self._bypass_line: Location | None = None
        self._first_uses = FirstUses(watcher)
        self._layer_hooks = HookSet()
        self._is_watching = False
        self._searched: list[_SearchedCall] = []
        self._output_kind = _OutputKind.CONTAINERS
        self._last_pass: tuple[object, ...] = ()
        self._accumulates = False
        self.reset()

    def set_params(self, params: ParamTable) -> None:
        self._release_resized(self._params)
        self._params = params
        self._searched, self._last_pass = [], ()
        self._record_changes()

    def reset(self) -> None:
        """Forget the calls that the last backward pass belonged to."""
        self.stop_watching()
        self._forwards = 0
        self._is_bypassed = self._passed_through_output = False
        self._searched = []

    def stop_watching(self) -> None:
        """Remove the hooks that look for the user's lines. Only a check step sets any."""
        if self._is_watching:
            self._is_watching = False
            self._layer_hooks.remove()
            self._first_uses.stop()

    def pre_forward(self, root: nn.Module, is_forward: bool, is_check_step: bool) -> None:
        self.stop_watching()
        self._take_baseline()
        self._forwards += is_forward
        self._is_bypassed |= not is_forward
        if not is_forward:
            self.record_bypass()
        if is_check_step and self._nested and self._nested_line is None:
            self._is_watching = True
            paths = {name.rpartition(".")[0] for name in self._nested}
            layers = [module for path, module in root.named_modules() if path in paths]
            self._layer_hooks.on_calls(layers, self._layer_called)

    def post_forward(self, output: object, is_check_step: bool) -> None:
        if self._is_watching:
            self._layer_hooks.remove()
        if not is_check_step or self._forwards > _MAX_SEARCHED_CALLS:
            self._searched = []
            return
        leaves, self._output_kind = _leaves_behind(tensors_in(output)), _kind_of(output)
        parameters = self._params.parameters
        reached = frozenset(index for index, parameter in enumerate(parameters) if id(parameter) in leaves)
        self._searched.append(_SearchedCall(reached, calling_line()))
        self._is_watching = True
        for index, (name, parameter) in enumerate(zip(self._params.names, parameters, strict=True)):
            if index not in reached and parameter.requires_grad and name not in self._first_uses.lines:
                self._first_uses.watch(name, parameter)

    def record_bypass(self) -> None:
        """The line that is running trains the model without its forward."""
        self._bypass_line = self._bypass_line or calling_line()

    def record_output_gradient(self) -> None:
        self._passed_through_output = True

    def record_no_sync_pass(self) -> None:
        self._accumulates = True

    def repeats_last_pass(self, ready: ReadyTracker) -> bool:
        """Whether the calls and the order of gradients are as when `usage` last ran, and so is its answer."""
        return (ready.log, self._forwards, self._is_bypassed, self._accumulates) == self._last_pass

    def usage(self, ready: ReadyTracker, is_check_step: bool) -> Usage:
        """At the end of the outermost backward pass."""
        self._last_pass = list(ready.log), self._forwards, self._is_bypassed, self._accumulates
        counts, nested = Counter(ready.log), ready.nested()
        self._take_baseline()
        if is_check_step:
            self._record_changes()
        names = self._params.names
        self._nested.update(names[index] for index in nested)
        is_bypassed = self._is_bypassed or not self._forwards
        if is_bypassed:
            self.record_bypass()  # the line of backward, unless a better one is known
        outside, defeats_search = [], False
        if self._searched and not is_bypassed:
            outside = sorted(counts.keys() - self._searched[-1].reached - nested)
            # DDP waits for every parameter that the outputs depend on. If the loss leaves an output out, DDP
            # can give its parameters an empty gradient, but only when backward passes through the others.
            can_fill_in = self._passed_through_output and self._output_kind == _OutputKind.CONTAINERS
            waits_for_ever = not can_fill_in and not self._searched[-1].reached <= counts.keys()
            defeats_search = waits_for_ever or self._output_kind == _OutputKind.OBJECT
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
            has_several_forwards=self._forwards > 1,
            accumulates=self._accumulates,
        )

    def _line_that_uses(self, index: int) -> Location | None:
        earlier_call = next((line for reached, line in self._searched if index in reached), None)
        return self._first_uses.lines.get(self._params.names[index], earlier_call)

    def _trainable_names(self) -> set[str]:
        pairs = zip(self._params.names, self._params.parameters, strict=True)
        return {name for name, parameter in pairs if parameter.requires_grad}

    def _current_accumulators(self) -> dict[str, Node]:
        pairs = zip(self._params.names, self._params.parameters, strict=True)
        with torch.enable_grad(), outside_transforms():
            return {
                name: get_gradient_edge(parameter).node
                for name, parameter in pairs
                if parameter.requires_grad and parameter.layout == torch.strided  # the others have no view
            }

    def _take_baseline(self) -> None:
        """Record what DDP's constructor would have hooked. It refuses lazy layers, so wait for those."""
        if is_capturing():  # an accumulator keeps the stream that made it, and the default one cannot capture
            self._accumulators = None
        elif self._accumulators is None and not self._params.lazy:
            self._accumulators = self._current_accumulators()
            self._trainable |= self._accumulators.keys()

    def _release_resized(self, old: ParamTable) -> None:
        """While a parameter's accumulator is alive, autograd expects gradients of the shape that it had."""
        for spec, parameter in zip(old.specs, old.parameters, strict=True):
            if self._accumulators and parameter.shape != spec.shape:
                self._accumulators.pop(spec.name, None)
                self._changed.add(spec.name)

    def _record_changes(self) -> None:
        """A parameter that is cast or replaced gets a new accumulator, on which stock DDP has no hook."""
        if self._accumulators is not None:
            for name, node in self._current_accumulators().items():
                if self._accumulators.setdefault(name, node) is not node:
                    self._accumulators[name] = node
                    self._changed.add(name)

    def _layer_called(self, args: object) -> None:
        # A reentrant checkpoint runs its first forward under no_grad.
        if not torch.is_grad_enabled() and not is_in_backward():
            self._nested_line = calling_line()


def _kind_of(output: object) -> _OutputKind:
    if isinstance(output, torch.Tensor) or not any(each.requires_grad for each in tensors_in(output)):
        return _OutputKind.CONTAINERS
    if isinstance(output, list | tuple | dict):
        return max(map(_kind_of, output.values() if isinstance(output, dict) else output))
    return _OutputKind.DATACLASS if is_dataclass(output) else _OutputKind.OBJECT


def _leaves_behind(outputs: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the leaf tensors that stock DDP's search would find."""
    nodes = nodes_behind(output.grad_fn for output in outputs)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
