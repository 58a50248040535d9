"""One run of a trial: a call, or a chunk of it, on an isolated replica that leaves no trace."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from ...patches.patcher import Patcher
from ...replicas.building import isolated_copy
from ...replicas.plan import LocatedModel
from ...replicas.replica import Isolated, making_replicas
from ...replicas.shared_state import SharedState
from ...replicas.withheld import WithheldAttribute
from ...reporting import Location
from ...reporting.locations import line_of
from ...stack import CallStack
from ...utils.random_state import DeviceRandomState
from ...utils.subclassing import bound_member
from ...utils.trees import tensors_in
from ..chunk import ChunkResult, in_threads, run_chunk
from ..code_path import PathRecorder
from ..draws import CallDraws, DrawPlan, ReplicaDraws
from ..errors import NotForReplicas, drop_frames, ends_use_of_gpus
from ..gather.reductions import ReductionTrace
from ..scatter import Scatter
from .deterministic import DeterministicMode
from .layers import RowsKey

_NEARLY_ZERO = 1e-3


@dataclass
class TrialRun:
    """One finished run: its result, what its modes recorded, and the copies of the weights that it used."""

    chunk: ChunkResult
    mode: DeterministicMode
    draws: ReplicaDraws
    recorder: PathRecorder = field(default_factory=PathRecorder)
    weights: list[torch.Tensor] = field(default_factory=list)
    inputs_given_gradients: tuple[int, ...] = ()  # by position among the call's tensors
    used_generators: frozenset[torch.device] = frozenset()  # the devices whose own generator it advanced
    error_line: Location | None = None  # `chunk.error` has no traceback

    def layer_rows(self, plan: DrawPlan) -> dict[RowsKey, torch.Tensor]:
        """The layers' outputs, up to the first draw that rightly differs between the whole and a chunk."""
        real = self.draws.real_draws
        first = next((count for count, site in enumerate(real) if site in plan.per_sample), len(real))
        return self.mode.layers.rows(first)


class TrialRunner:
    """Runs one call, or its chunks, as often as asked. Every run starts from the same state."""

    def __init__(
        self,
        patcher: Patcher,
        located: LocatedModel,
        method: str,
        devices: Sequence[torch.device],
        scatter: Scatter,
        syncs_batch_norm: bool,
    ) -> None:
        self._patcher, self._method, self._devices = patcher, method, devices
        self._syncs_batch_norm = syncs_batch_norm
        self.model = located.model
        self.has_exact_sums = False  # in the runs from now on
        self.shared = SharedState(located, [value for _, value in scatter.arguments.named()])
        self._start = DeviceRandomState(devices)
        self._draws = CallDraws(devices[0], {**located.generators(), **scatter.generators()})
        self._whole: DeterministicMode | None = None
        self._initial_values = dict(_values_for_zero_weights(self.model))

    def run(
        self,
        scatter: Scatter,
        index: int | None,
        device: torch.device | None = None,
        *,
        keeps_activations: bool = False,
        is_reseeded: bool = False,
    ) -> TrialRun:
        """One chunk, or the whole batch for None."""
        device = device or self._devices[index or 0]
        draws = ReplicaDraws(self._draws, 0, device, is_reseeded=is_reseeded)
        mode = DeterministicMode(
            draws,
            None if index is None else self._whole,
            scatter.samples(index),
            keeps_activations,
            self._syncs_batch_norm,
            self.has_exact_sums,
        )
        if index is None and not is_reseeded:
            self._whole = mode
        if is_reseeded:
            self._start.reseed()
        before = DeviceRandomState(self._devices)
        run = TrialRun(ChunkResult(device), mode, draws)
        try:
            self._run(run, scatter, index, keeps_activations)
        except Exception as error:
            run.chunk.error = error
        if isinstance(run.chunk.error, WithheldAttribute):  # the trial starts again, from the same state
            self.restore()
        _raise_if_fatal(run.chunk.error, is_chunk=index is not None)
        if run.chunk.error is not None:
            run.error_line = line_of(run.chunk.error)
            drop_frames(run.chunk.error)
            run.chunk, run.weights = ChunkResult(device, error=run.chunk.error), []
        elif not keeps_activations:
            self._release_weights(run.chunk)
        run.used_generators = before.changed_devices()
        if (name := self.restore() or self.shared.written_copy(run.chunk.writes.values())) is not None:
            run.chunk.error = NotForReplicas(f"forward writes {name}, which all replicas would share")
        return run

    def _release_weights(self, chunk: ChunkResult) -> None:
        """Let the copies that forward did not write share the model's memory, so that the next run fits."""
        written = {id(write.holder) for write in chunk.writes.values()} | self._initial_values.keys()
        for weight in self.model.parameters():
            copy = chunk.tracked.get(id(weight))
            is_plain = type(weight) is nn.Parameter and not weight.is_inference()
            if copy is not None and is_plain and id(weight) not in written:
                copy.data = weight.data

    def restore(self) -> str | None:
        """Undo the last run. Returns the name of something it wrote that replicas could not share."""
        self._start.restore()
        torch.clear_autocast_cache()
        return self.shared.restore()

    def _run(self, run: TrialRun, scatter: Scatter, index: int | None, keeps_activations: bool) -> None:
        patcher, device = self._patcher, run.chunk.device
        substitutes = {**self.shared.array_copies(), **run.draws.substitutes}
        with making_replicas():
            root = isolated_copy(self.model, device, self._initial_values, as_parameters=index is None)
            replica = patcher.repair(
                root, device, self.shared.located, Isolated(self._initial_values), substitutes
            )
            args, kwargs = scatter.chunk(index, replica)
        run.mode.weights = {id(each): number for number, each in enumerate(root.parameters())}
        run.weights = [each for each in root.parameters() if each.requires_grad and each.is_leaf]
        inputs = [(each, each.requires_grad) for each in tensors_in((args, kwargs))]
        trace = ReductionTrace(
            lambda: patcher.policy.keep_modes_in_running_module(CallStack()), keeps_samples=True
        )
        forward = functools.partial(
            run.recorder.run, functools.partial(bound_member(root, self._method), *args, **kwargs)
        )

        def job() -> ChunkResult:
            activations = contextlib.nullcontext() if keeps_activations else _no_activations()
            return run_chunk(
                patcher, replica, forward, trace, [activations, run.draws.active(), run.mode.active()]
            )

        if device.type != "cuda":
            run.chunk = job()
        elif index is None:
            run.chunk = in_threads([job], [device])[0]
        else:
            # A second job makes torch use threads, which do not see the script's thread-local settings.
            run.chunk = in_threads([job, lambda: ChunkResult(device)], [device, device])[0]
        run.inputs_given_gradients = tuple(
            position
            for position, (each, had) in enumerate(inputs)
            if each.requires_grad and each.is_leaf and not had
        )


def _raise_if_fatal(error: BaseException | None, *, is_chunk: bool) -> None:
    if error is None or isinstance(error, NotForReplicas):
        return
    if is_chunk and ends_use_of_gpus(error):
        raise RuntimeError(
            "ddpfix: a kernel failed on one chunk of the batch, in a trial of splitting the call, and CUDA "
            "cannot recover from that. The kernel may have been given indices into the whole batch. Pass "
            'strategy="none", or launch with torchrun.'
        ) from error
    if not isinstance(error, Exception) or ends_use_of_gpus(error):
        raise error


def _no_activations() -> contextlib.AbstractContextManager[None]:
    def unpack(_: None) -> torch.Tensor:
        raise RuntimeError("the trial kept no activations")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)


def _values_for_zero_weights(model: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that starts at or near zero would hide what feeds it, and any split would pass."""
    for number, weight in enumerate(model.parameters(), 1):
        is_trained = weight.requires_grad and weight.is_floating_point() and weight.numel()
        if is_trained and torch.linalg.vector_norm(weight.detach(), torch.inf) < _NEARLY_ZERO:
            steps = torch.arange(weight.numel(), device=weight.device) % 1009 + number
            yield id(weight), (0.1 * steps.square().float().sin()).reshape(weight.shape).to(weight.dtype)
