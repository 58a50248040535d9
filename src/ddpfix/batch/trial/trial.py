"""Runs one call whole and split, on isolated replicas, and decides from the results how such calls run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from ...inspection.kinds import is_library_class
from ...patches.patcher import Patcher
from ...replicas.plan import LocatedModel
from ...utils.trees import tensors_in
from ..closeness import TOLERANCES, are_close
from ..draws import DrawPlan
from ..errors import NotForReplicas, drop_frames, is_out_of_memory
from ..gather.guessed import GuessingGatherer
from ..gather.learned import LearningGatherer
from ..gather.ops import CHANGES, CannotGather
from ..gather.writes import gather_writes, written_tensors
from ..plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from ..readings import other_readings
from ..scatter import Scatter
from . import hazards
from .gradients import GradientsDiffer, Inconclusive, compare_gradients
from .layers import Layers, compare_layers
from .precision import without_tf32
from .runner import TrialRun, TrialRunner
from .stock_faults import line_of_forward, stock_faults


def run_trial(
    patcher: Patcher,
    located: LocatedModel,
    method: str,
    devices: Sequence[torch.device],
    scatter: Scatter,
    gather: Mapping[str, int | str],
    *,
    syncs_batch_norm: bool,
    tries_other_readings: bool = True,
) -> SplitPlan:
    """It leaves the model, the arguments and the random state as they were.

    With `tries_other_readings`, other readings of the shapes are tried if `scatter` does not pass.
    """
    if reason := hazards.before_running(located):
        return RunWhole(reason)
    with without_tf32(), _until_out_of_memory():
        runner = TrialRunner(patcher, located, method, devices, scatter, syncs_batch_norm)
        return _Trial(patcher, runner, devices, scatter, gather).decide(tries_other_readings)
    torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what torch's allocator keeps
    return Unverified(
        Basis.INCONCLUSIVE, "the trial did not fit in the GPU's memory", reading=scatter.reading
    )


@contextlib.contextmanager
def _until_out_of_memory() -> Iterator[None]:
    """Ends the block at that error. The tensors that its frames hold are freed with it."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        drop_frames(error)  # from Python 3.12 on, this generator's frame puts the error in a cycle


def _is_mismatch(plan: SplitPlan) -> bool:
    """Whether the chunks ran, and their results, writes or gradients were not the whole batch's."""
    return isinstance(plan, RunWhole) and bool(plan.reason == CHANGES or plan.path or plan.forced_split)


class _Trial:
    """One run with the whole batch, and the splits that are compared with it."""

    def __init__(
        self,
        patcher: Patcher,
        runner: TrialRunner,
        devices: Sequence[torch.device],
        scatter: Scatter,
        gather: Mapping[str, int | str],
    ) -> None:
        self._patcher, self._runner, self._devices = patcher, runner, devices
        self._scatter, self._overrides = scatter, gather
        self._keeps_activations = False
        self._whole = self._run(scatter, None)
        if not isinstance(self._whole.chunk.error, NotForReplicas | None):
            self._keeps_activations = True  # forward may take gradients of its own
            self._whole = self._run(scatter, None)
        self._tolerance = self._whole.mode.tolerance or TOLERANCES[torch.float32]

    def decide(self, tries_other_readings: bool) -> SplitPlan:
        if refusal := self._refusal():
            return refusal
        plan = self._check(self._scatter)
        if isinstance(plan, Verified) or (
            isinstance(plan, Unverified) and plan.basis is Basis.FORWARD_RAISES
        ):
            return plan
        differing = [self._scatter] if _is_mismatch(plan) else []
        for scatter in other_readings(self._scatter) if tries_other_readings else ():
            with _until_out_of_memory():
                if isinstance(other := self._check(scatter), Verified) and not other.repeats_work:
                    return other
                differing += [scatter] if _is_mismatch(other) else []
        plan = replace(plan, is_provisional=bool(self._whole.chunk.writes))
        if differing and self._devices[0].type == "cuda":
            with _until_out_of_memory():
                return self._first_to_pass_with_exact_sums(differing) or plan
        return plan

    def _first_to_pass_with_exact_sums(self, scatters: Sequence[Scatter]) -> SplitPlan | None:
        """Rounding may have caused the mismatch. This is slower, and the tolerance is the same."""
        self._runner.has_exact_sums = True
        del self._whole  # its results take room
        self._whole = self._run(self._scatter, None)
        for scatter in scatters if self._whole.chunk.error is None else ():
            plan = self._check(scatter)
            if scatter is self._scatter and not isinstance(plan, RunWhole):
                return plan
            if isinstance(plan, Verified) and not plan.repeats_work:
                return plan
        return None

    def _run(self, scatter: Scatter, index: int | None, device: torch.device | None = None) -> TrialRun:
        """Raises if it runs out of memory on the first GPU. Another GPU that is full is left out."""
        run = self._runner.run(scatter, index, device, keeps_activations=self._keeps_activations)
        if not is_out_of_memory(run.chunk.error):
            return run
        if run.chunk.device == self._devices[0]:
            raise torch.cuda.OutOfMemoryError(str(run.chunk.error))
        return self._run(scatter, index, self._devices[0])

    def _refusal(self) -> SplitPlan | None:
        """What the run with the whole batch alone decides."""
        whole = self._whole
        if (error := whole.chunk.error) is not None:
            plan = self._after_error(whole, "a replica with the whole batch")
            may_pass_later = isinstance(plan, RunWhole) and not isinstance(error, NotForReplicas)
            return replace(plan, is_provisional=may_pass_later)
        if whole.used_generators - {self._devices[0]}:
            return RunWhole("forward seeds every GPU's generator, so the replicas would race")
        if hazards.writes_shared_memory(whole.chunk):
            return RunWhole("forward writes memory that two of its tensors share", is_provisional=True)
        if whole.mode.freezes_weights:
            return RunWhole("forward freezes a weight", is_provisional=True)
        if hazards.changes_hooks(whole.chunk):
            return RunWhole("forward removes a hook", is_provisional=True)
        return None

    def _check(self, scatter: Scatter) -> SplitPlan:
        """The plan that one way of splitting deserves."""
        runs = []
        for index in range(len(scatter.sizes)):
            runs.append(self._run(scatter, index))
            if (error := runs[-1].chunk.error) is not None:
                # If the user's own error does not occur on the first GPU, the split did not cause it.
                is_users = index and not is_library_class(type(error))
                if is_users and not self._run(scatter, index, self._devices[0]).chunk.error:
                    return Unverified(Basis.FORWARD_RAISES, reading=scatter.reading)
                return self._after_error(runs[-1], "a replica")
        draws = DrawPlan.of(self._whole.draws, [run.draws for run in runs])
        layers = self._compare_layers(runs, draws)
        mismatch = RunWhole(CHANGES, "output")
        try:
            # A difference that has been seen stands, whether or not there is room to see more.
            with _until_out_of_memory() if layers is Layers.DIFFERENT else contextlib.nullcontext():
                plan = self._learn(scatter, runs, draws)
        except CannotGather as failure:
            mismatch = RunWhole(failure.reason, failure.path)
        else:
            if layers is not Layers.DIFFERENT:
                runs.clear()
                return self._with_gradients_checked(scatter, plan, layers)
        if not self._has_the_wholes_shapes(scatter, runs):
            return mismatch
        unverified = Unverified(Basis.OVERRIDE, reading=scatter.reading, draws=draws)
        if (
            layers is not Layers.DIFFERENT
            and self._has_noise_for_each_sample(draws)
            and self._depends_on_noise
        ):
            return replace(unverified, basis=Basis.INCONCLUSIVE, reason="the model draws noise of its own")
        return replace(mismatch, forced_split=unverified)

    def _compare_layers(self, runs: list[TrialRun], draws: DrawPlan) -> Layers:
        """After a draw for each sample the layers may rightly differ, and then they show nothing."""

        def compare(plan: DrawPlan) -> Layers:
            whole, *chunks = (run.layer_rows(plan) for run in (self._whole, *runs))
            return compare_layers(whole, chunks, self._tolerance)

        if not all(self._rounding_explains_flip(run, runs) for run in runs):
            return Layers.DIFFERENT
        before_draws = compare(draws)
        if before_draws is Layers.DIFFERENT or not draws.per_sample:
            return before_draws
        throughout = compare(DrawPlan())
        return Layers.INCOMPLETE if throughout is Layers.DIFFERENT else throughout

    def _rounding_explains_flip(self, flipped: TrialRun, runs: list[TrialRun]) -> bool:
        """If every layer before a near-tie gave the whole batch's very numbers, other samples decided it."""
        earlier = flipped.mode.layers_before_flip
        if earlier is None:
            return True
        whole, *chunks = (run.layer_rows(DrawPlan()) for run in (self._whole, *runs))
        whole = {key: rows for key, rows in whole.items() if key.layer in earlier}
        return compare_layers(whole, chunks, 0) is Layers.DIFFERENT

    def _learn(self, scatter: Scatter, runs: list[TrialRun], draws: DrawPlan) -> Verified:
        """Raises `CannotGather` if no rule gives the whole batch's results and writes."""
        whole, chunks = self._whole, [run.chunk for run in runs]
        learner = LearningGatherer(
            chunks, scatter.sizes, self._overrides, whole.chunk, self._tolerance, whole.draws.saved_states
        )
        with torch.no_grad():
            result = learner.gather([chunk.result for chunk in chunks], "output", whole.chunk.result)
            writes = gather_writes(learner, whole.chunk) if self._patcher.keeps_writes else []
        rules = learner.finish()
        rules.may_be_chance |= hazards.has_nan(whole.chunk)  # NaN equals NaN here, whatever the split
        faults = stock_faults(scatter, chunks, result, rules, line_of_forward(self._runner.model))
        return Verified(
            rules,
            reading=scatter.reading,
            draws=draws,
            needs_trace=learner.used_traces,
            written_tensors=written_tensors(writes),
            written_paths=tuple(write.path for write, _ in writes if not write.is_shared_setting),
            stock_faults=tuple(faults),
            inputs_given_gradients=whole.inputs_given_gradients,
            branches_on_values=whole.mode.reads_values or any(site.source != "cuda" for site in draws.shared),
            code_path=frozenset().union(*(run.recorder.finish(run.draws.host_sites()) for run in runs)),
            notes=tuple(whole.mode.notes()),
        )

    def _with_gradients_checked(self, scatter: Scatter, plan: Verified, layers: Layers) -> SplitPlan:
        plan = replace(plan, repeats_work=layers is Layers.REPEATED)
        has_only_losses = all(each.numel() == 1 for each in tensors_in(self._whole.chunk.result))
        if not (hazards.has_own_backward(self._whole) or (has_only_losses and layers is Layers.INCOMPLETE)):
            return plan
        comparison = compare_gradients(self._runner, scatter, self._overrides, plan.rules)
        if isinstance(comparison, GradientsDiffer):
            forced = Unverified(Basis.OVERRIDE, reading=plan.reading, draws=plan.draws)
            return RunWhole("its backward gives other gradients when the call is split", forced_split=forced)
        if isinstance(comparison, Inconclusive):
            return replace(plan, unchecked=f"its gradients could not be compared ({comparison.reason})")
        return plan

    def _has_the_wholes_shapes(self, scatter: Scatter, runs: list[TrialRun]) -> bool:
        """Whether the result has the one-device shapes when it is gathered by guessing."""
        gatherer = GuessingGatherer(
            [run.chunk for run in runs], scatter.sizes, self._overrides, dim=scatter.dim
        )
        with contextlib.suppress(CannotGather), _until_out_of_memory(), torch.no_grad():
            result = gatherer.gather([run.chunk.result for run in runs], "output")
            shapes = [
                [each.shape for each in tensors_in(value)] for value in (result, self._whole.chunk.result)
            ]
            return shapes[0] == shapes[1]
        return False

    def _has_noise_for_each_sample(self, draws: DrawPlan) -> bool:
        return bool(self._whole.used_generators) or not draws.per_sample.isdisjoint(
            self._whole.draws.real_draws
        )

    @cached_property
    def _depends_on_noise(self) -> bool:
        """Whether other random numbers change the whole batch's result. If not, they explain no mismatch."""
        other = self._runner.run(
            self._scatter, None, keeps_activations=self._keeps_activations, is_reseeded=True
        )
        values = [
            (run.chunk.result, [each.value for each in run.chunk.writes.values()])
            for run in (other, self._whole)
        ]
        return other.chunk.error is None and not are_close(values[0], values[1], self._tolerance)

    def _after_error(self, run: TrialRun, where: str) -> RunWhole | Unverified:
        error = run.chunk.error
        if isinstance(error, NotForReplicas):
            return RunWhole(str(error), location=error.location)
        if self._patcher.skips_any:  # the skipped patch may be the cause
            return Unverified(Basis.FORWARD_RAISES, reading=self._scatter.reading)
        reason = f"{where} raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        return RunWhole(reason, location=run.error_line)
