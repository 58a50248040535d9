"""Says why the run on several GPUs is not the one-GPU run, and which line to add."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...reporting.locations import quoted, shortened
from ...rules import explaining
from ..comparing import Difference
from ..fingerprints import Snapshot
from .events import BatchRead, StepTaken
from .layers import BATCH_NORM, first_difference, has_other_samples
from .running import ScriptRun
from .verdict import Conclusion

_PREPARE = "model = ddpfix.prepare(model)"
_PREPARE_TRAINER = "trainer = ddpfix.prepare(trainer)"
_SHARD = "loader = ddpfix.shard(loader, split_batches=True)"
_GATHER = "scores, y = ddpfix.gather((model(x), y))"
_MEAN = "loss = ddpfix.mean(loss, weight=count)"
_MIN_BATCHES = 4  # in fewer, a share of a data set may take as many batches as all of it


def of_failure(run: ScriptRun) -> Conclusion:
    """An error or a hang on several GPUs."""
    failure = run.failure
    assert failure is not None
    explanation = remedy = ""
    counts = {len(each.steps) for each in run.ranks}
    lengths = {each.batches[-1].length for each in run.ranks if each.batches}
    if rules := explaining(f"{failure.detail}\n{failure.traceback}"):
        likeliest = next(
            (rule for rule in rules for each in run.findings if each.name == rule.name), rules[0]
        )
        explanation = f"{likeliest.name}: {likeliest.what}"
        remedy = _PREPARE if likeliest.patched else likeliest.remedy
    elif len(lengths) > 1:
        explanation, remedy = "The ranks have different numbers of batches.", _SHARD
    elif "by peer" in failure.detail:  # gloo notices that a rank has ended, where NCCL would hang
        explanation = "Another rank left its loop, or ended, while this one still trained."
        remedy = f"Give all ranks as many batches, with `{_SHARD}`, and stop on ddpfix.mean(metric)."
    elif failure.outcome == "hang":
        explanation = "A rank waits in a collective that another does not reach."
        explanation += " They have taken different numbers of steps." * (len(counts) > 1)
        remedy = (
            "Keep collectives, and calls of the model that train, out of branches that only some ranks take. "
            f"In place of DistributedDataParallel, use `{_PREPARE}`."
        )
    return Conclusion(
        failure.outcome,
        failure.detail,
        failure.outcome,
        explanation,
        remedy,
        failure.step,
        traceback=failure.traceback,
        findings=tuple(run.findings),
        output=run.output,
    )


def of_same_samples(run: ScriptRun, reference: ScriptRun) -> Conclusion | None:
    ranks = run.ranks
    if len(ranks) < 2:
        return None
    inputs = [[step.forwards.inputs for step in each.steps[: run.steps]] for each in ranks]
    has_inputs = any(tensors for step in inputs[0] for tensors in step)
    trained = {key for step in ranks[0].steps for key in step.forwards.iterations}
    firsts = [next((batch for batch in each.batches if batch.iteration in trained), None) for each in ranks]
    if has_inputs and all(each == inputs[0] for each in inputs):
        detail = "every rank saw the same samples at every step"
    elif not _splits_batches(firsts, run, reference) and all(
        each
        and each.iteration
        and (each.length or 0) >= _MIN_BATCHES
        and abs((each.length or 0) - each.iteration.dataset.length / len(each.indices)) < 1
        for each in firsts
    ):
        detail = "every rank reads the whole data set, so all see the same samples in an epoch"
    else:
        return None
    return Conclusion(
        "different", detail, "same-samples", "The data is not split between the ranks.", _SHARD, 1
    )


def _splits_batches(firsts: Sequence[BatchRead | None], run: ScriptRun, reference: ScriptRun) -> bool:
    """Whether the ranks read one batch, and each gives the model only a part of it.

    That their inputs differ does not show this, since each may have added its own noise to the whole batch.
    """
    whole = reference.ranks[0].steps[0].forwards.inputs
    return all(each == firsts[0] for each in firsts) and all(
        step.forwards.inputs != whole for each in run.ranks for step in each.steps[:1]
    )


def of_ranks_that_differ(run: ScriptRun, difference: Difference) -> Conclusion:
    """`difference` is from rank 0's values."""
    findings = tuple(run.findings)
    drift = next((each for each in findings if each.name == "weights-drift"), None)
    if drift is not None:
        explanation, remedy = drift.problem, drift.fix
    elif difference.what == "gradient":
        explanation = "Nothing exchanges this gradient, or the script changes it after the exchange."
        remedy = findings[0].fix if findings else f"{_PREPARE}, for each module with weights that trains"
    else:
        explanation = "The ranks start from different weights, or step or write them differently."
        remedy = f"{_PREPARE}, which gives all ranks the first one's weights and says where they part"
    return Conclusion(
        "different",
        f"{difference} from rank 0's",
        "ranks-differ",
        f"weights-drift: {explanation}",
        remedy,
        difference.step + 1,
        difference.parameter,
        findings=findings,
    )


def of_shared_file(run: ScriptRun) -> Conclusion | None:
    writers: dict[str, int] = {}
    for process in run.ranks:
        for write in process.writes:
            if (
                write.is_truncated
                and writers.setdefault(write.path, process.sender.pid) != process.sender.pid
            ):
                return Conclusion(
                    "different",
                    f"several ranks opened {shortened(write.path)} for writing, at {quoted(write.line)}",
                    "shared-file",
                    "They overwrite each other, and one may read the file half-written.",
                    "ddpfix.save(obj, path) in place of torch.save, or write under `if ddpfix.rank() == 0:`",
                )
    return None


def of_rates(step: int, expected: Sequence[float], actual: Sequence[float]) -> Conclusion | None:
    for ours, theirs in zip(expected, actual, strict=False):
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            return Conclusion(
                "different",
                f"the learning rate is {theirs:g}, and {ours:g} on one GPU",
                "learning-rate",
                "The rate or its schedule depends on the number of devices, or on one rank's own metric.",
                "Use one rate for one total batch size, and step a schedule on ddpfix.mean(metric).",
                step + 1,
            )
    return None


def of_difference(
    difference: Difference, reference: StepTaken, by_rank: Sequence[StepTaken], tolerance: float
) -> Conclusion:
    """The ranks agree with each other, and `difference` is their first from the reference."""
    base = Conclusion("different", str(difference), step=difference.step + 1, parameter=difference.parameter)

    def because(cause: str, explanation: str, remedy: str) -> Conclusion:
        return replace(base, cause=cause, explanation=explanation, remedy=remedy)

    forwards, is_under_trainer = [each.forwards for each in by_rank], by_rank[0].is_under_trainer
    whole_batch = _PREPARE_TRAINER if is_under_trainer else _PREPARE
    if len(by_rank) > 1:
        whole_batch = f"{_GATHER} before the loss, or {_MEAN}"
    if difference.what == "value":
        explanation = "The gradients agree, so the script writes the weights, or steps differently."
        return because("weights-written", explanation, "Pass what it writes through ddpfix.mean.")
    if (factor := _constant_factor(reference.gradients, by_rank[0].gradients, tolerance)) is not None:
        explanation = (
            f"All gradients are {factor:.4g} times those on one GPU, so the loss is scaled by the number of "
            "devices."
        )
        remedy = f"{whole_batch}, and take any factor for the number of devices out of the loss"
        return because("scaled-loss", explanation, _PREPARE_TRAINER if is_under_trainer else remedy)

    layer = first_difference(reference.forwards, forwards)
    if has_other_samples(reference.forwards, forwards) or (layer and layer.has_other_inputs):
        return Conclusion(
            "inconclusive",
            "the two runs saw different samples, so their gradients say nothing about the model",
            "different-samples",
            "The script draws or splits its data outside a DataLoader, or with a generator that differs.",
            f"Read the data through `{_SHARD}`, and seed every generator alike on all ranks.",
            difference.step + 1,
        )
    name = layer and (f"`{layer.layer.name}`" if layer.layer.name else f"a {layer.layer.kind} layer")
    if layer and layer.layer.kind == BATCH_NORM:
        explanation = f"Outputs first differ at {name}: batch norm sees only each device's own samples."
        return because("batch-norm", explanation, "model = ddpfix.prepare(model, sync_batch_norm=True)")
    if reference.forwards.draws_noise:
        explanation = "Forward draws random numbers that could not be held still."
        return replace(
            because("noise", explanation, "Turn that noise off to verify."), outcome="inconclusive"
        )
    if layer:
        explanation = (
            f"Outputs first differ at {name}: forward mixes samples, or keeps a state that differs between "
            "the devices."
        )
        remedy = "Mix the samples after ddpfix.gather." if len(by_rank) > 1 else whole_batch
        return because("outputs-differ", explanation, remedy)
    if not all(each.layers for each in (reference.forwards, *forwards)):
        explanation = "No layer's outputs could be seen, as under torch.compile, so the cause is unknown."
        return because("unknown", explanation, "Verify again with TORCHDYNAMO_DISABLE=1.")
    explanation = (
        "Each sample's outputs agree, and the gradients do not. So the loss compares samples, or averages "
        "over counts that differ between the devices."
    )
    if is_under_trainer and len(by_rank) > 1:
        whole_batch = f"{_PREPARE_TRAINER}, and ddpfix.gather for a loss across samples"
    return because("loss-across-samples", explanation, whole_batch)


def _constant_factor(expected: Snapshot, actual: Snapshot, tolerance: float) -> float | None:
    pairs = [
        pair
        for name, values in expected.items()
        for pair in zip(values or (), actual.get(name) or (), strict=False)
    ]
    size = math.fsum(ours * ours for ours, _ in pairs)
    factor = math.fsum(ours * theirs for ours, theirs in pairs) / size if size else 0.0
    rest = math.fsum((theirs - factor * ours) ** 2 for ours, theirs in pairs)
    is_multiple = rest < (10 * tolerance * factor) ** 2 * size
    return factor if is_multiple and abs(factor - 1) > 10 * tolerance else None
