"""One supervised model on one rank: its calls, its backward passes, and its part in an exchange."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ..comm import collectives
from ..comm.channel import Channel
from ..reporting import Finding, Reporter
from ..torch_private import reducer as private
from ..unsupported import Unsupported, find_unsupported
from ..utils.compiling import uncompiled
from ..utils.hooks import HookSet
from ..utils.trees import tensors_in
from .audit import FIRST_STEPS, Audit, is_audited
from .buffers import NO_BUFFERS, Buffers
from .evidence import Evidence
from .keywords import Settings
from .param_table import ParamTable
from .reduction import Reduction, union
from .status import Status
from .syncing import SyncDecision
from .usage import Observer, Usage

# By the id of a parameter. Prepared models may share parameters, or hold one another.
_OWNERS: "dict[int, ModelState]" = {}


class Supervisor(Protocol):
    """What a member needs of the process around it."""

    def call_began(self, member: "ModelState") -> None: ...
    def gradient_came(self, member: "ModelState", through_output: bool) -> None: ...
    def dismiss(self, member: "ModelState") -> None: ...


@dataclass(frozen=True)
class Terms:
    """What the engine decides about a member."""

    group: Any
    settings: Settings
    reporter: Reporter
    skip: Collection[str]
    may_sync: Callable[[], bool]
    on_unsupported: Callable[[Unsupported], None]


class ModelState:
    def __init__(self, root: nn.Module, terms: Terms, supervisor: Supervisor) -> None:
        self.root, self.terms, self._supervisor = weakref.ref(root), terms, supervisor
        self.slot: int | None = None  # the number that all ranks know it by
        self.is_closed = False
        self.is_syncing = False  # in a backward pass that ends with an exchange
        self.has_unsent_gradients = False
        self.is_idle = True  # no backward pass since an optimizer last stepped
        self.has_own_collectives = False  # in backward, where buckets must not get between them
        self.reduction = Reduction(terms.group, terms.settings, self._on_ready)
        self._buffers, self._audit, self._evidence = Buffers(), Audit(terms.skip), Evidence()
        self._lazy_layers = HookSet()
        self.step = 1
        self._calls = 0
        self._has_passed_in_call = False
        self.sync = SyncDecision(terms.may_sync)
        self._last_pass: tuple[object, ...] = ()
        self._status: Status | None = None
        self.params = ParamTable(root, _OWNERS)
        self.unequal = set(self.params.names)  # not yet known to be the same on all ranks
        self.observer = Observer(self.params)
        self._take_on(root)

    def close(self) -> None:
        self.is_closed = True
        self._supervisor.dismiss(self)
        self._let_go()
        self.observer.stop_watching()
        self.reduction.listen_to([])
        self.reduction.drop_buckets()
        self.params, self._buffers = ParamTable(nn.Module()), Buffers()
        self.observer = Observer(self.params)

    def refresh(self) -> None:
        """Follow parameters that were cast, moved, resized, replaced, added or removed."""
        root = self.root()
        if root is None:
            self.close()
        elif self.params.is_outdated(root):
            unsupported = find_unsupported(root)
            if unsupported is not None and not unsupported.is_whole:
                self.close()
                self.terms.on_unsupported(unsupported)
            else:
                self._take_stock(root)

    def _take_stock(self, root: nn.Module) -> None:
        old = self.params
        self._let_go()
        new = self.params = ParamTable(root, _OWNERS)
        known = {
            (id(each), about.shape) for each, about in zip(old.parameters, old.descriptions, strict=True)
        }
        for parameter, about in zip(new.parameters, new.descriptions, strict=True):
            if (id(parameter), about.shape) not in known:
                self.unequal.add(about.name)
        self.unequal &= set(new.names)
        self.observer.follow(new)
        self._take_on(root)

    def _take_on(self, root: nn.Module) -> None:
        self.needs_handshake = True
        self._last_pass, self._status = (), None
        _OWNERS.update(dict.fromkeys(map(id, self.params.parameters), self))
        self.reduction.listen_to(self.params.parameters)
        self.has_own_collectives |= any(isinstance(module, nn.SyncBatchNorm) for module in root.modules())
        if self.params.lazy:
            lazy = [each for each in root.modules() if any(map(nn.parameter.is_lazy, each.parameters(False)))]
            self._lazy_layers.on_calls(lazy, self._lazy_layer_called)

    def count_arrival(self, parameter: torch.Tensor) -> None:
        """Of a gradient that came before the hooks were set."""
        parameters = self.params.parameters
        self.reduction.ready.log += [index for index, each in enumerate(parameters) if each is parameter]

    def _lazy_layer_called(self, args: object) -> None:
        if self.trains():
            self.sync_module_states()

    def _let_go(self) -> None:
        self._lazy_layers.remove()
        for parameter in self.params.parameters:
            _OWNERS.pop(id(parameter), None)

    @property
    def is_due(self) -> bool:
        return self.has_unsent_gradients and self.slot is not None and self.terms.may_sync()

    def trains(self) -> bool:
        """Whether a call made now is a forward that trains, and not a checkpoint's recomputation."""
        root = self.root()
        if root is None or self.is_closed or not torch.is_grad_enabled() or private.is_in_backward():
            return False
        return any(parameter.requires_grad for parameter in root.parameters())

    def sync_module_states(self) -> None:
        """Before a forward: weights that are new must be the same on all ranks."""
        root = self.root()
        if root is not None and self.params.has_newcomers(root):
            self.refresh()
        if not self.is_closed:
            self._supervisor.call_began(self)

    def open_call(self, arguments: Any, is_forward: bool) -> bool:
        """Whether the call trains, and so has to be closed."""
        self._calls += not private.is_in_backward()
        if not self.trains():
            return False
        self.sync_module_states()
        self.sync.is_in_call, self._has_passed_in_call = True, False
        self._audit.saw_inputs(arguments, self.step)
        self.observer.call_began(self.root() or nn.Module(), is_forward, is_audited(self.step))
        return True

    def close_call(self, result: Any) -> None:
        outputs = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
        self.observer.call_ended(result, is_audited(self.step))
        if self._has_passed_in_call and not outputs:  # manual optimization: no backward is still to come
            self.observer.end_pass()
        self.sync.call_ended(has_graph=bool(outputs))
        # This rank may have no gradient at all, and has to take part nevertheless.
        for node in {output.grad_fn for output in outputs}:
            node.register_prehook(self._output_reached)  # type: ignore[union-attr]

    @uncompiled
    def _output_reached(self, gradients: object) -> None:
        if private.is_full_backward() and not self.is_closed:
            self._supervisor.gradient_came(self, through_output=True)
            self.observer.passed_through_output = True

    @uncompiled
    def _on_ready(self) -> None:
        self._supervisor.gradient_came(self, through_output=False)

    def begin_pass(self) -> None:
        self.observer.stop_watching()
        before, arrived = self.params, list(self.reduction.ready.log)
        self.refresh()
        for index in arrived if self.params is not before else ():
            self.count_arrival(before.parameters[index])
        self.is_syncing = self.sync.take() and not self.is_closed
        self.is_idle, self.has_unsent_gradients = False, True
        if self.is_syncing:
            self.reduction.begin()
        else:
            self.observer.accumulates = True

    def end_pass(self) -> None:
        self.is_syncing, self._status = False, None
        self.reduction.end()
        self.observer.end_pass()
        if self.sync.is_in_call:  # a second backward in this call has a forward, too
            self._has_passed_in_call = True
            self.observer.call_began(self.root() or nn.Module(), is_forward=True, study=False)

    def status(self) -> Status:
        if self._status is None:
            root, digests = self.root(), NO_BUFFERS
            if root is not None and self.terms.settings.broadcasts_buffers:
                digests = self._buffers.collect(root, self.params.buffer_slots)
            usage = self._new_usage() if self.is_syncing else None
            self._status = Status(self.reduction.states(), digests, self._calls, self.is_syncing, usage)
        return self._status

    def _new_usage(self) -> Usage | None:
        ready, study = self.reduction.ready, is_audited(self.step)
        this_pass = ready.log, self.observer.calls_summary()
        if this_pass == self._last_pass and not study:
            return None
        self._last_pass = list(ready.log), this_pass[1]
        counts = Counter(ready.log)
        self.reduction.learn(counts)
        return self.observer.usage(counts, ready.nested(), study)

    def complete(self, statuses: Sequence[Status], channel: Channel, active: Sequence[int]) -> list[Finding]:
        """Make gradients and buffers equal. `active`: the ranks that have not run out of batches."""
        root, step, params = self.root(), self.step, self.params
        states = union([status.gradients for status in statuses])
        buffers = self._buffers.shared([status.buffers for status in statuses], channel)
        findings = self._audit.never_trained(params, states, step) if step <= FIRST_STEPS else []
        if is_audited(step) and len(active) == channel.size:
            findings += self._audit.compare(root or nn.Module(), params, buffers, channel, step)
        self.reduction.average(states, channel, step)
        collectives.broadcast(list(buffers.values()), active[0], self.terms.group, params.device)
        by_rank = {channel.ranks[rank]: statuses[rank] for rank in active}
        self._evidence.record_exchange(by_rank, params.names, step)
        self._evidence.publish(self.terms.reporter)
        self.step, self._calls, self._status, self.has_unsent_gradients = step + 1, 0, None, False
        return findings


def owners_within(root: nn.Module) -> set[ModelState]:
    return {_OWNERS[id(parameter)] for parameter in root.parameters() if id(parameter) in _OWNERS}
