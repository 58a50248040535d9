"""One model on one rank: its phase, its parameters, and its part in an exchange.

[Note: CUDA graphs]
While a graph is captured, kernels are recorded and not run, and any wait for the GPU or query of it is an
error. So a captured step only exchanges gradients and buffers, which each replay then repeats. Nothing that
reads values runs: no handshake, monitor or digest. Host messages use no GPU, and still decide the routes.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from ..comm import collectives, launcher
from ..comm.channel import Channel
from ..reporting import Finding, Reporter, debug
from ..torch_private import reducer as private
from ..torch_private.modules import is_transformed
from ..unsupported import Unsupported, find_unsupported
from ..utils.devices import is_capturing
from ..utils.hooks import HookSet
from .buffers import NO_BUFFERS, Buffers
from .drift import causes
from .drift.detector import DriftDetector
from .drift.initialisation import Initialisation
from .drift.rules import INITIALISED_IN_FORWARD, UNEXCHANGED_UPDATE
from .drift.without_exchange import UpdatesWithoutExchange
from .evidence import Evidence
from .handshake import Handshake
from .in_backward import OptimizersInBackward
from .keywords import SyncSettings
from .monitors import MonitorSet, Step
from .no_sync import SyncDecision
from .param_table import ParamTable, ignored_names
from .phase import Phase
from .reduction import Reduction
from .schedule import is_check_step
from .skipped_batches import SKIPPED_BATCHES, SkippedBatches
from .status import NoUsage, Status, gradients_on_any_rank
from .usage import Usage, UsageTracker

if TYPE_CHECKING:
    from .process_state import ProcessState

_IN_FORWARD = (Phase.FORWARD, Phase.FORWARD_RESUMED)


@dataclass(frozen=True)
class ModelConfig:
    """What the engine decides about one model's exchange."""

    # Weak, since a loss's graph or a wrapper may keep this state for longer than the script keeps its group.
    group_reference: "weakref.ref[dist.ProcessGroup]"
    settings: SyncSettings
    reporter: Reporter
    skip: Collection[str]
    may_sync: Callable[[], bool]  # False inside `no_sync`
    on_unsupported: Callable[[Unsupported], None]  # a framework has sharded the model since `prepare`
    # A wrapper's constructor has made the weights equal, so a call that may run on one rank need not.
    is_wrapped: bool = False

    @property
    def group(self) -> dist.ProcessGroup:
        """Only until the model's state is closed."""
        group = self.group_reference()
        assert group is not None
        return group


@dataclass
class _Progress:
    """What has happened to one model since its last exchange."""

    step: int  # the number of the next exchange, the same on all ranks
    calls: int = 0  # validation included
    unused_forwards: set[int] = field(default_factory=set)  # by the number of the call
    has_gradients: bool = False  # from a backward pass on this rank
    status: Status | None = None  # as it was sent, since the ranks may need several rounds to agree


class ModelState:
    """One model whose gradients ddpfix exchanges. `ProcessState` calls its methods in the order of a step.

    It holds the model weakly. Other files read its attributes and call methods, and never assign to them.
    """

    def __init__(self, root: nn.Module, config: ModelConfig, process: "ProcessState") -> None:
        self.root, self.config, self._process = weakref.ref(root), config, process
        self.phase = Phase.IDLE
        self._phase_after_backward = Phase.IDLE  # not IDLE where backward runs inside forward
        self._progress = _Progress(step=1)
        self._had_backward = False  # since an optimizer last stepped

        # What is exchanged, and how.
        self.params = ParamTable(root, process.owners)
        self.handshake = Handshake(self.params)
        on_ready = partial(process.on_parameter_gradient, self)
        self.reduction = Reduction(lambda: config.group, config.settings, on_ready, self.label)
        self._buffers = Buffers()
        self._sync = SyncDecision(config.may_sync)
        self._lazy_layer_hooks = HookSet()
        self._initialisation = Initialisation()
        self.optimizers_in_backward = OptimizersInBackward()

        # What is only reported.
        self.usage = UsageTracker(self.params, process.watcher)
        self._evidence = Evidence()
        self._monitors = MonitorSet(config.skip)
        self._drift = DriftDetector(config.skip, process.owners)
        self._updates = UpdatesWithoutExchange(
            process.unused_numbers, lambda: process.group_state(config.group).collectives_so_far()
        )
        self._skipped_batches = SkippedBatches()
        self._claim_parameters(root)

    @property
    def step(self) -> int:
        return self._progress.step

    def label(self) -> str:
        """For the debug log."""
        number = "new" if self.handshake.model_id is None else f"model {self.handshake.model_id}"
        return f"{self.config.reporter.model_name} ({number}), step {self.step}"

    def is_alive(self) -> bool:
        """False once it is closed, its model is freed, or the script has destroyed its group."""
        is_open = self.phase is not Phase.CLOSED and self.root() is not None
        return is_open and launcher.is_alive(self.config.group)

    def is_training_call(self) -> bool:
        """Whether a call made now builds a graph for backward, and is not a checkpoint's recomputation."""
        root = self.root()
        if root is None or self.phase is Phase.CLOSED or not torch.is_grad_enabled():
            return False
        return not private.is_in_backward() and any(each.requires_grad for each in root.parameters())

    def may_run_on_one_rank(self, is_forward: bool) -> bool:
        """Whether a call may be an evaluation that the other ranks skip, before the first handshake."""
        if not self.config.is_wrapped or self.handshake.model_id is not None:
            return False
        return not (is_forward and getattr(self.root(), "training", False))

    def has_gradients_to_exchange(self) -> bool:
        """Whether passes under `no_sync` have left gradients, and `no_sync` has ended since."""
        return self._progress.has_gradients and self.config.may_sync()

    # One step, in order

    def count_call(self) -> None:
        """Also one that builds no graph: it may write weights, and stock DDP would broadcast buffers."""
        if private.is_in_backward() or self.phase is Phase.CLOSED:
            return
        self._progress.calls += 1
        if is_transformed() or is_capturing():
            return
        if self.handshake.model_id is not None:
            self._initialisation.pre_call(self.params)
        may_learn = torch.is_grad_enabled() or getattr(self.root(), "training", False)
        if may_learn and self.config.may_sync() and UNEXCHANGED_UPDATE.name not in self.config.skip:
            finding = self._updates.pre_call(self.params, self.config.group)
            if finding is not None and not self._progress.has_gradients:
                self.config.reporter.advise(finding)

    def pre_forward(self, inputs: object, is_forward: bool) -> None:
        """`is_forward` is False for the model's other methods, which a stock wrapper would not see."""
        self._set_phase_outside_backward(Phase.FORWARD)
        step = self._progress.step
        is_checked, is_captured = is_check_step(step), is_capturing()
        if is_captured:
            self._monitors.close()
        elif is_checked:
            self._monitors.pre_forward(step, inputs)
        self._skipped_batches.pre_forward()
        if not is_transformed() and not is_captured:
            self._drift.pre_forward(step, inputs)
            if self.handshake.model_id is not None:
                self._initialisation.pre_call(self.params)
        self.usage.pre_forward(self.root() or nn.Module(), is_forward, is_checked)

    def post_forward(self, output: object, has_graph: bool) -> int:
        """Returns the number of the call, for `on_output_gradient`."""
        progress = self._progress
        self._drift.post_forward()
        self._skipped_batches.post_forward()
        self.usage.post_forward(output, is_check_step(progress.step))
        if has_graph:
            self._sync.record_forward()
            if getattr(self.root(), "training", False):
                progress.unused_forwards.add(progress.calls)
        elif self._phase_after_backward is Phase.FORWARD_RESUMED:  # no further backward pass can follow
            self.usage.reset()
        self._set_phase_outside_backward(Phase.IDLE)
        return progress.calls

    def on_output_gradient(self, call: int) -> None:
        self._progress.unused_forwards.discard(call)

    def pre_backward(self) -> None:
        """When a backward pass first reaches this model."""
        self.usage.stop_watching()
        old, ready = self.params, list(self.reduction.ready.log)
        self.refresh()
        if self.phase is Phase.CLOSED:
            return
        if self.params is not old:  # a new table starts an empty log, with other indices
            for index in ready:
                self.reduction.mark_ready(old.parameters[index])
        self._progress.has_gradients = self._had_backward = True
        if not is_capturing():
            self._drift.mark(self.step, causes.FORWARD)
        self._skipped_batches.pre_backward()
        self.optimizers_in_backward.take_over(self.params.parameters)
        if self._sync.decide(is_inside_forward=self._phase_after_backward in _IN_FORWARD):
            self.phase = Phase.BACKWARD
            self.reduction.pre_backward()
        else:
            self.phase = Phase.BACKWARD_NO_SYNC
            self.usage.record_no_sync_pass()

    def status(self) -> Status:
        """What this rank tells the others when backward ends."""
        progress = self._progress
        if progress.status is None:
            root, digest = self.root(), NO_BUFFERS
            if root is not None and self.config.settings.broadcasts_buffers:
                digest = self._buffers.digest(root, self.params.buffer_slots)
            usage, is_captured = self._usage_to_send(), is_capturing()
            progress.status = Status(
                self.reduction.gradient_kinds(),
                digest,
                progress.calls,
                usage,
                self._skipped_batches.counts(len(progress.unused_forwards)),
                None if is_captured else self._drift.digest_to_send(progress.step, root or nn.Module()),
                is_captured,
            )
        return progress.status

    def _usage_to_send(self) -> Usage | NoUsage:
        if self.phase is not Phase.BACKWARD:
            return NoUsage.NOT_REACHED
        is_checked = is_check_step(self._progress.step)
        if not is_checked and self.usage.repeats_last_pass(self.reduction.ready):
            return NoUsage.UNCHANGED
        self.reduction.learn_from_pass()
        return self.usage.usage(self.reduction.ready, is_checked)

    def exchange(self, statuses: Sequence[Status], channel: Channel, active: Sequence[int]) -> list[Finding]:
        """Make gradients and buffers equal on all ranks. `active`: the group's ranks that have not joined.

        Each collective here depends only on `statuses` and the step. See [Note: Order of collectives].
        """
        step, params = self._progress.step, self.params
        gradients = gradients_on_any_rank(statuses)
        buffers = self._buffers.on_all_ranks([status.buffers for status in statuses], channel)
        root, reached = self.root() or nn.Module(), self.reduction.ready.log
        view = Step(step, root, params, buffers, gradients, reached, len(active) == channel.size)
        may_read = not any(status.is_captured for status in statuses)  # see [Note: CUDA graphs]
        findings = self._monitors.check(view, channel) if may_read and is_check_step(step) else []
        self.reduction.average(gradients, channel, step)
        self.optimizers_in_backward.take_over(params.parameters)  # this rank's pass may not have come here
        if may_read:
            findings += self._compare_ranks(view, statuses, channel)
        if buffers:
            what = f"{self.label()}, buffers" if debug.is_on else ""
            collectives.broadcast(list(buffers.values()), active[0], self.config.group, params.device, what)
        by_rank = {channel.ranks[rank]: statuses[rank] for rank in active}
        self._evidence.record_exchange(by_rank, params.names, step)
        self._evidence.publish(self.config.reporter)
        if debug.is_on:
            debug.log(f"exchanged: {self.label()}")
        self._progress = _Progress(step + 1)
        self._updates.post_exchange()
        self._skipped_batches.post_exchange()
        return findings

    def _compare_ranks(self, step: Step, statuses: Sequence[Status], channel: Channel) -> list[Finding]:
        skip, findings = self.config.skip, []
        if not self._drift.has_reported_weights:
            is_wanted = self.config.settings.broadcasts_weights and INITIALISED_IN_FORWARD.name not in skip
            findings += self._initialisation.synchronize(step, channel, is_wanted)
        findings += self._drift.check(step, [status.digest for status in statuses], channel)
        if step.number == 1 and self.handshake.overwritten is not None:
            findings += filter(None, [self.handshake.overwritten.find_copy()])
        if step.has_all_ranks and SKIPPED_BATCHES.name not in skip:
            counts = [status.batches for status in statuses]
            findings += filter(None, [self._skipped_batches.check(step.number, counts, channel.ranks)])
        return findings

    def post_backward(self, *, keep_newest: bool = False) -> None:
        """After every pass that reached this model, also one that raised. See `Reduction.post_backward`."""
        self._progress.status = None
        if self.phase is Phase.BACKWARD_NO_SYNC and not is_capturing():
            self._initialisation.post_pass_without_exchange(self.params)
        self.reduction.post_backward(keep_newest=keep_newest)
        self.usage.reset()
        if self._phase_after_backward in _IN_FORWARD:
            self._phase_after_backward = Phase.FORWARD_RESUMED
            # The call that is still running counts as the forward of its next backward pass too.
            self.usage.pre_forward(self.root() or nn.Module(), is_forward=True, is_check_step=False)
        self.phase = self._phase_after_backward

    def pre_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (root := self.root()) is not None and not is_capturing():
            self._drift.pre_optimizer_step(self.step, root, optimizer)

    def post_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Show the monitors which parameters may have been updated from this rank's gradients alone."""
        had_backward, self._had_backward = self._had_backward, False
        root = self.root()
        if root is None or self.config.group.size() == 1:
            return
        if not is_capturing():
            self._drift.post_optimizer_step(self.step, root, optimizer)
        suspects: Collection[str]
        if not had_backward and self.params.has_new_parameters(root):
            self.refresh()  # new parameters have no hooks, so a pass that reached only those went unseen
            suspects = self.handshake.unsynced
        elif self._progress.has_gradients:
            suspects = set(self.params.names)
        else:
            return
        pairs = zip(self.params.names, self.params.parameters, strict=True)
        unexchanged = {name: parameter for name, parameter in pairs if name in suspects}
        for finding in self._monitors.post_optimizer_step(optimizer, unexchanged):
            self._progress.has_gradients = False  # they are applied, so it is too late to exchange them
            self.config.reporter.add(finding)

    def has_unused_forward(self) -> bool:
        return bool(self._progress.unused_forwards)

    def forget_unused_forwards(self) -> None:
        self._progress.unused_forwards.clear()

    def forget_forwards(self) -> None:
        self._sync.forget_forwards()

    def _set_phase_outside_backward(self, phase: Phase) -> None:
        """A backward pass that is still open keeps its phase, until `post_backward`."""
        if self.phase is not Phase.CLOSED:
            if self.phase is self._phase_after_backward:
                self.phase = phase
            self._phase_after_backward = phase

    # Parameters that change

    def refresh(self) -> None:
        """Follow parameters that were cast, moved, resized, replaced, added or removed. Not a collective."""
        root = self.root()
        if root is None:
            self.close()
        elif self.params.is_outdated(root):
            unsupported = find_unsupported(root)
            if unsupported is not None and not unsupported.is_whole:
                self.close()
                self.config.on_unsupported(unsupported)
            else:
                self._replace_params(root)

    def follow_ignored_names(self) -> None:
        """The script may have told DDP or `replicate` to ignore some parameters since `prepare`."""
        root = self.root()
        if root is not None and ignored_names(root) != self.params.ignored:
            self._replace_params(root)

    def close(self) -> None:
        """Remove every hook, and hold no tensor of the model's. Not a collective."""
        if self.phase is Phase.CLOSED:
            return
        self.phase = self._phase_after_backward = Phase.CLOSED
        self._process.unregister(self)
        self._release_parameters()
        self.usage.stop_watching()
        self.params, self._buffers = ParamTable(nn.Module()), Buffers()
        self.reduction.track(self.params)
        self.reduction.drop_buckets()
        self._monitors.close()
        self._drift.post_forward()
        self._drift = DriftDetector(self.config.skip, ())
        self.usage = UsageTracker(self.params, self._process.watcher)

    def _replace_params(self, root: nn.Module) -> None:
        old = self.params
        self._release_parameters()
        self.params = ParamTable(root, self._process.owners)
        self._progress.status = None
        self.handshake.parameters_changed(old, self.params)
        self.usage.set_params(self.params)
        self._claim_parameters(root)

    def _claim_parameters(self, root: nn.Module) -> None:
        self._process.claim(self)
        self._drift.track(self.params)
        self.reduction.track(self.params)
        if any(isinstance(module, nn.SyncBatchNorm) for module in root.modules()):
            self.reduction.disable_overlap()
        if self.params.lazy:
            # These make their weights in the middle of forward, which must be equal before they are used.
            lazy = [each for each in root.modules() if any(map(is_lazy, each.parameters(recurse=False)))]
            self._lazy_layer_hooks.on_calls(lazy, self._lazy_layer_called)

    def _release_parameters(self) -> None:
        self._lazy_layer_hooks.remove()
        self.optimizers_in_backward.release()
        self._process.release(self)

    def _lazy_layer_called(self, args: object) -> None:
        if self.is_training_call():
            self._process.sync_new_weights(self)
