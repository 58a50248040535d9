"""Orders the runs of a script, and reaches the verdict."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...reporting.locations import shortened
from ..comparing import Resynced
from ..fingerprints import norm
from ..job import Record
from ..processes import MIN_TIMEOUT, SETUP_TIMEOUT, SLOWDOWN_ALLOWED, STEP_TIMEOUT
from . import causes
from .comparing import Names, ScriptComparer, first_between
from .events import Iteration, IterationKey, ScriptTask
from .files import FilesSetAside
from .loaders import whole_batches
from .running import ScriptRun, run_script
from .verdict import Conclusion, ScriptVerdict


@dataclass(frozen=True)
class ScriptJob:
    """What the command was asked to do."""

    command: Sequence[str]  # Python's arguments
    gpus: int
    ddp: bool
    steps: int
    simulated: bool
    environment: Callable[[int], Mapping[str, str]]  # for a run with that many GPUs
    show: Callable[[str, int], None]  # which run has taken how many steps

    @property
    def script(self) -> str:
        return self.command[self.command[0] == "-m"]


class _RunFailed(Exception):
    """A further run, which was to settle a doubt, did not end as the first did."""


def verify_script(job: ScriptJob) -> ScriptVerdict:
    with tempfile.TemporaryDirectory(prefix="ddpfix-", ignore_cleanup_errors=True) as name:
        runs = _Runs(job, Path(name).resolve())
        try:
            several, reference = runs.both()
            judge = _Judge(job, runs, several, reference)
            conclusion = judge.conclusion()
        finally:
            runs.set_aside.put_back()
    steps = min(several.steps, reference.steps)
    return ScriptVerdict(
        job.script, job.gpus, job.simulated, job.ddp, steps, conclusion, judge.notes(conclusion)
    )


class _Runs:
    """Starts runs, each from the files that the first had. It keeps what made the last reference fair."""

    def __init__(self, job: ScriptJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        self.set_aside = FilesSetAside(folder)
        self._last: ScriptRun | None = None
        self._gpus_used: set[int] = set()
        self._idle_limit = MIN_TIMEOUT
        self._reference_task = ScriptTask(job.steps, is_reference=True)
        self._reference_ranks: int | None = None

    @property
    def stream_factor(self) -> int:
        return self._reference_task.stream_factor

    def both(self) -> tuple[ScriptRun, ScriptRun]:
        several = self.several()
        reference = self._first_reference(several)
        # Only the reference shows how long the script may rightly be idle, as when it waits for a download.
        limit = SLOWDOWN_ALLOWED * reference.longest_idle
        is_hung = several.failure is not None and several.failure.outcome == "hang"
        if is_hung and reference.failure is None and reference.longest_idle > MIN_TIMEOUT / 3:
            self._idle_limit = min(limit, SETUP_TIMEOUT)
            several = self.several()
            reference = self._first_reference(several)
        if (factor := _stream_factor(several, reference)) > 1:
            self._reference_task = dataclasses.replace(self._reference_task, stream_factor=factor)
            reference = self.reference()
        elif _accumulates_instead(several, reference):
            batches = _trained_batches(several, in_turn=True)
            self._reference_task = dataclasses.replace(self._reference_task, batches=batches)
            reference = self.reference()
        return several, reference

    def several(self, resync_folder: Path | None = None) -> ScriptRun:
        job = self._job
        task = ScriptTask(job.steps, is_reference=False, resync_folder=resync_folder)
        return self._run(task, job.gpus, job.gpus if job.ddp else None, self._idle_limit)

    def reference(self, *, perturbed: bool = False, resync_folder: Path | None = None) -> ScriptRun:
        task = dataclasses.replace(self._reference_task, perturbed=perturbed, resync_folder=resync_folder)
        return self._run(task, 1, self._reference_ranks, STEP_TIMEOUT)

    def resynced(self) -> tuple[ScriptRun, ScriptRun]:
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            return self.reference(resync_folder=Path(name)), self.several(Path(name))

    def _first_reference(self, several: ScriptRun) -> ScriptRun:
        self._reference_task = dataclasses.replace(self._reference_task, batches=_trained_batches(several))
        reference = self.reference()
        if reference.failure and not reference.steps and self._job.ddp and self._reference_ranks is None:
            self._reference_ranks = 1  # a script that is written for torchrun needs its variables
            reference = self.reference()
        return reference

    def _run(self, task: ScriptTask, gpus: int, ranks: int | None, idle_limit: float) -> ScriptRun:
        job, title = self._job, "one GPU" if gpus == 1 else f"{gpus} GPUs"
        if self._last is not None:
            self.set_aside.add(self._last.writes)
        job.show(title + " again" * (gpus in self._gpus_used), 0)
        self._gpus_used.add(gpus)
        self._last = run_script(
            job.command,
            job.environment(gpus),
            task,
            ranks=ranks,
            idle_limit=idle_limit,
            folder=self._folder,
            on_step=lambda steps: job.show(title, steps),
        )
        return self._last


def _trained_batches(run: ScriptRun, *, in_turn: bool = False) -> dict[IterationKey, Iteration]:
    """The whole batches of the iterations that every rank has trained on."""
    by_rank: list[dict[IterationKey, Iteration]] = []
    for process in run.ranks:
        trained = {key for step in process.steps for key in step.forwards.iterations}
        by_rank.append({})
        for batch in process.batches:
            if batch.iteration is not None and batch.iteration in trained:
                by_rank[-1].setdefault(batch.iteration, Iteration(batch.length)).batches.append(batch.indices)
    keys = [key for each in by_rank[:1] for key in each if all(key in other for other in by_rank)]
    return {key: whole_batches([each[key] for each in by_rank], in_turn=in_turn) for key in keys}


def _accumulates_instead(several: ScriptRun, reference: ScriptRun) -> bool:
    """Whether the script keeps its total batch itself, by accumulating over more batches on one GPU."""
    if len(several.ranks) < 2 or not reference.steps:
        return False
    ours, *theirs = (each.steps[0].forwards for each in (reference.ranks[0], *several.ranks))
    return bool(ours.iterations) and ours.count == sum(each.count for each in theirs) > theirs[0].count


def _stream_factor(several: ScriptRun, reference: ScriptRun) -> int:
    """How many times the reference's batch the devices had together, if it comes from a stream."""
    if not several.steps or not reference.steps or all(each.iteration for each in reference.ranks[0].batches):
        return 1
    ours, *theirs = (
        max((len(rows) for call in each.steps[0].forwards.inputs[:1] for rows in call[:1]), default=0)
        for each in (*reference.ranks[:1], *several.ranks)
    )
    return sum(theirs) // ours if ours and not sum(theirs) % ours else 1


class _Judge:
    """Looks for what went wrong, the most basic fault first."""

    def __init__(self, job: ScriptJob, runs: _Runs, several: ScriptRun, reference: ScriptRun) -> None:
        self._job, self._runs, self._several, self._reference = job, runs, several, reference
        self._steps = min(several.steps, reference.steps)
        self._notes: list[str] = []

    def conclusion(self) -> Conclusion:
        several = self._several
        return (
            self._without_reference()
            or (several.failure and causes.of_failure(several))
            or self._not_one_against_several()
            or causes.of_same_samples(several, self._reference)
            or (self._difference() if self._steps else None)
            or self._other_length()
            or causes.of_shared_file(several)
            or Conclusion("same")
        )

    def _without_reference(self) -> Conclusion | None:
        reference, too = self._reference, " too" if self._several.failure else ""
        if failure := reference.failure:
            return Conclusion(
                "inconclusive",
                f"the script {'fails' if failure.outcome == 'error' else 'hangs'} on one GPU{too}: "
                f"{failure.detail}",
                "fails-on-one-gpu",
                traceback=failure.traceback,
                output=reference.output,
            )
        if not reference.steps:
            detail = "the script ended without stepping an optimizer"
            explanation = "verify compares the gradients and weights at each torch.optim.Optimizer.step()."
            return Conclusion(
                "inconclusive", detail, "no-optimizer-step", explanation, output=reference.output
            )
        sizes = [norm(step.gradients) for step in reference.ranks[0].steps]
        if not any(sizes) or not all(map(math.isfinite, sizes)):
            detail = f"on one GPU the gradients are {'not finite' if any(sizes) else 'all zero or missing'}"
            return Conclusion("inconclusive", detail, "no-gradients")
        return None

    def _not_one_against_several(self) -> Conclusion | None:
        """Runs that use the same devices agree whatever the script does, which proves nothing."""
        if (ranks := len(self._reference.ranks)) > 1:
            detail = f"with one GPU at hand, the script still trained in {ranks} processes"
            remedy = "Take the number of processes from torch.cuda.device_count()."
            return Conclusion("inconclusive", detail, "same-devices", remedy=remedy)
        processes = self._several.ranks
        devices = {device for each in processes for step in each.steps for device in step.forwards.layers}
        if len(devices) <= len(processes) == 1:
            seen = (
                f"the model ran on {min(devices)} alone" if devices else "no layer was seen on a second one"
            )
            detail = f"with {self._job.gpus} GPUs at hand, {seen}"
            remedy = "Add `model = ddpfix.prepare(model)`, or pass --ddp if the script is meant for torchrun."
            return Conclusion("inconclusive", detail, "same-devices", remedy=remedy)
        return None

    def _difference(self) -> Conclusion | None:
        ours, theirs = self._reference.ranks[0], self._several.ranks
        names = Names(ours)
        first, *others = (names.record(each, self._steps) for each in theirs)
        if difference := first_between(first, others):
            return causes.of_ranks_that_differ(self._several, difference)
        start, their_start = names.start(ours), names.start(theirs[0])
        if self._several.steps == self._reference.steps and (
            difference := first_between(start, [their_start])
        ):
            return self._other_start(difference.parameter)

        comparer = ScriptComparer(
            names.record(ours, self._steps), start.weights[0], lambda: self._perturbed(names)
        )
        self._notes += comparer.notes
        rates = (
            causes.of_rates(index, step.rates, theirs[0].steps[index].rates)
            for index, step in enumerate(ours.steps[: self._steps])
        )
        other_rate = next(filter(None, rates), None)
        try:
            outcome, difference, reason = comparer.compare([first], lambda: self._resynced(names))
        except _RunFailed:
            return other_rate or Conclusion(
                "inconclusive", "the runs differ slightly, and a further one failed", "rounding"
            )
        if difference is None or (
            other_rate and (other_rate.step or 0) <= difference.step + (difference.what == "value")
        ):
            return other_rate
        if outcome == "inconclusive":
            return Conclusion(
                outcome,
                f"{difference}{reason}",
                "rounding",
                "One rounding error can flip a ReLU or a maximum, and so change a gradient by this much.",
                "Verify without autocast, or with a larger batch or fewer --steps.",
                step=difference.step + 1,
                parameter=difference.parameter,
            )
        by_rank = [each.steps[difference.step] for each in theirs]
        conclusion = causes.of_difference(
            difference, ours.steps[difference.step], by_rank, comparer.tolerance
        )
        return dataclasses.replace(conclusion, findings=tuple(self._several.findings))

    def _perturbed(self, names: Names) -> Record:
        run = self._runs.reference(perturbed=True)
        if run.steps < self._steps:
            raise _RunFailed
        return names.record(run.ranks[0], self._steps)

    def _resynced(self, names: Names) -> Resynced:
        reference, several = self._runs.resynced()
        if min(reference.steps, several.steps) < self._steps:
            return None
        return names.record(reference.ranks[0], self._steps), [names.record(several.ranks[0], self._steps)]

    def _other_start(self, parameter: str) -> Conclusion:
        written = [
            shortened(each.path) for each in self._several.writes if each.is_truncated or not each.is_new
        ]
        explanation = "They are drawn from a generator without a seed, set from the first batch, or sharded."
        if written:
            explanation += f" Or the script resumed from what its first run wrote, such as {written[-1]}."
        return Conclusion(
            "inconclusive",
            f"the two runs start from different values of {parameter}",
            "different-start",
            explanation,
            "Seed every generator, and give the script an empty folder for its checkpoints.",
            parameter=parameter,
        )

    def _other_length(self) -> Conclusion | None:
        counts = [len(each.steps) for each in self._several.ranks] or [0]
        if set(counts) == {self._reference.steps}:
            return None
        return Conclusion(
            "different",
            f"one GPU took {self._reference.steps} steps, and several took "
            f"{' and '.join(map(str, sorted(set(counts))))}",
            "other-length",
            "The script decides when to stop from the number of devices, or from one rank's own metric.",
            "Decide on ddpfix.mean(metric), and use ddpfix.shard(loader, split_batches=True).",
            self._steps + 1,
        )

    def notes(self, conclusion: Conclusion) -> tuple[str, ...]:
        reference, several, notes = self._reference, self._several, list(self._notes)
        batches = [batch for each in reference.processes.values() for batch in each.batches[:1000]]
        if larger := next((each for each in batches if len(each.indices) > each.own_size > 0), None):
            notes.append(_total_batch_note(len(larger.indices), larger.own_size))
        elif (factor := self._runs.stream_factor) > 1:
            size = next(each.own_size for each in batches if each.iteration is None)
            notes.append(_total_batch_note(factor * size, size))
        if reference.steps and (turned_off := reference.ranks[0].steps[-1].turned_off):
            notes.append(
                f"Turned off or fixed in both runs, to compare them: {', '.join(sorted(turned_off))}."
            )
        if 0 < self._steps < self._job.steps and not (several.failure or reference.failure):
            notes.append(f"The script ended after {self._steps} steps.")
        if conclusion.cause != "shared-file" and (shared := causes.of_shared_file(several)):
            notes.append(f"Also, {shared.detail}. Use {shared.remedy}.")
        unlisted = (each for each in several.findings if each not in conclusion.findings)
        notes += [f"ddpfix warned, {each.name}: {each.problem}" for each in unlisted]
        return tuple(dict.fromkeys(notes))


def _total_batch_note(total: int, own: int) -> str:
    return f"The batch size is per device, so the one-GPU run got the same total batch: {total}, not {own}."
