"""Trains one subject in every column, and gives each a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import ddpfix

from . import results
from .columns import Column, Trained, train_column, train_on_one_gpu
from .comparing import differing, distance
from .processes import Failure
from .results import Cell, Result
from .subject import Excluded, Subject
from .training import Recipe, Run, batch_for, batch_norms, built, learning_rate, train, weights_of

_NOISE_MARGIN = 2  # times the distance between one-device runs with different noise


def judge(subject: Subject, columns: Sequence[Column]) -> Result:
    result = Result(subject.name, subject.kind)
    try:
        jury = Jury(subject)
    except Exception as error:
        failure = Failure.of(error)
        reason = str(error) if isinstance(error, Excluded) else f"fails on one device: {failure.message}"
        return replace(result, excluded=reason, details=failure.traceback)
    result.cells = {each.title: replace(jury.verdict(each), is_ours=each.is_ours) for each in columns}
    if not any(each.is_ours for each in columns):
        return result
    try:
        model, loss = built(jury.recipe)
        report = ddpfix.diagnose(model, lambda twin: loss(twin, batch_for(0, 0, "cpu")))
        result.diagnosis, result.details = [_place(each) for each in report.findings], str(report)
    except Exception as error:
        failure = Failure.of(error)
        result.diagnosis_error, result.details = failure.message, failure.traceback
    return result


class Jury:
    def __init__(self, subject: Subject, *, freezes_batch_norm: bool = False) -> None:
        recipe = Recipe(subject, freezes_batch_norm=freezes_batch_norm)
        model, loss = built(recipe)
        self._start, self._has_batch_norm = weights_of(model), bool(batch_norms(model))
        self.recipe = replace(recipe, rate=learning_rate(model, loss))
        self._references = {ranks: train(self.recipe, "cpu", range(ranks)) for ranks in (1, 2)}
        alone, averaged = (each.weights[-1] for each in self._references.values())
        if not all(np.isfinite(value).all() for each in (alone, averaged) for value in each.values()):
            raise Excluded("its weights are not finite after training on one device")
        # The control: a rank that exchanged nothing would end at `alone`.
        if not differing(alone, averaged, self._start):
            raise Excluded("its weights depend too little on the data for a comparison to fail")

    def verdict(self, column: Column) -> Cell:
        ranks = train_column(column, self.recipe)
        if failures := [each for each in ranks if isinstance(each, Failure)]:
            # The other rank sees only that its peer has gone.
            failure = min(failures, key=lambda each: "Connection" in each.message)
            return Cell(results.ERROR, failure.message, failure.traceback)
        warnings = [each for each in ranks[0].findings if not each.patched]
        reason = "; ".join(f"{each.name}: {each.problem}" for each in warnings)
        details = "\n".join(map(str, ranks[0].findings))
        wrong = self._wrong(ranks, self._references[column.ranks])
        if wrong and self._agrees_with_one_gpu(column, ranks):
            wrong = []
        if not wrong:
            if 0 < _busy_gpus(ranks) < column.gpus or any(each.name == "runs-whole" for each in warnings):
                return Cell(results.WHOLE, reason or "no warning", details)
            return Cell(results.WARNED if warnings else results.RIGHT, reason, details)
        if column.ranks == 1 and (excuse := self._excuse(column, ranks[0])):
            return Cell(results.RIGHTLY_DIFFERENT, "; ".join(filter(None, [excuse, reason])), details)
        summary = f"{len(wrong)} of {len(self._start)} parameters differ, {wrong[0]} the most"
        if any(each.name != "runs-whole" for each in warnings):
            return Cell(results.WRONG_BUT_WARNED, f"{summary}; {reason}", details)
        if not self._wrong(ranks, self._references[column.ranks], step=-2):
            return Cell(results.WRONG_WHEN_RAGGED, summary, details)
        return Cell(results.WRONG, summary, details)

    def _wrong(self, ranks: Sequence[Trained], reference: Run, step: int = -1) -> list[str]:
        lists = (differing(each.run.weights[step], reference.weights[step], self._start) for each in ranks)
        return max(lists, key=len)

    def _agrees_with_one_gpu(self, column: Column, ranks: Sequence[Trained]) -> bool:
        reference = train_on_one_gpu(column, self.recipe)
        return isinstance(reference, Run) and not self._wrong(ranks, reference)

    def _excuse(self, column: Column, trained: Trained) -> str:
        """A rightful cause of a difference, where a second experiment bears it out."""
        recipe, reference = self.recipe, self._references[1]
        causes = []
        if self._has_batch_norm:
            recipe = replace(recipe, freezes_batch_norm=True)
            recipe = replace(recipe, rate=learning_rate(*built(recipe)))
            reference, (frozen,) = train(recipe, "cpu", [0]), train_column(column, recipe)
            # A second experiment that ran whole would say nothing about the split.
            if isinstance(frozen, Failure) or _busy_gpus([frozen]) < _busy_gpus([trained]):
                return ""
            trained = frozen
            causes.append("batch statistics")
            if not self._wrong([trained], reference):
                return causes[0]
        expected = reference.weights[-1]
        other = train(replace(recipe, noise_seed=1), "cpu", [0]).weights[-1]
        is_near = distance(trained.run.weights[-1], expected) <= _NOISE_MARGIN * distance(other, expected)
        if is_near and differing(other, expected, self._start):
            return " and ".join([*causes, "noise"])
        return ""


def _busy_gpus(ranks: Sequence[Trained]) -> int:
    """`count_work` leaves out trials, which use every GPU whatever they decide."""
    return len({device for each in ranks for device in each.run.work})


def _place(finding: ddpfix.Finding) -> str:
    return f"{finding.name}  {Path(finding.file).name}:{finding.line}" if finding.file else finding.name
