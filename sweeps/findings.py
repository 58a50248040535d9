"""Measures the faults that `diagnose` misses and its false alarms, with stock torch as the truth."""

from . import environment  # noqa: F401

# isort: split
import argparse
import fnmatch
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ddpfix
from ddpfix.grad_sync import rules as grad_sync_rules

from . import CACHE, results
from .columns import COLUMNS, LIMIT
from .command import warm_up
from .judging import Jury
from .processes import Failure, in_processes
from .results import Result
from .subject import Subject
from .training import ROWS, Recipe, batch_for, built
from .transformers_models.catalogue import subjects

FOUND, MISSED, FALSE_ALARM, QUIET = "fault found", "fault missed", "false alarm", "rightly no finding"
MOST_FALSE_ALARMS = 0.02  # of all architectures
_STOCK = {each.name: each for each in COLUMNS if not each.is_ours}
_DDP_FINDINGS = frozenset(rule.name for rule in grad_sync_rules.RULES)


class Question(NamedTuple):
    """Whether one stock wrapper has a fault on batches like one example."""

    title: str
    column: str
    step: int  # whose batch is the example
    faults: Collection[str]  # the wrapper's verdicts that say it has

    def outcome(self, truth: Result, findings: Sequence[ddpfix.Finding]) -> tuple[str, str]:
        """Only a finding about this wrapper counts, so that one about the other cannot hide a miss."""
        cell, is_ddp = truth.cells[_STOCK[self.column].title], self.column == "stock-ddp"
        relevant = [each for each in findings if (each.name in _DDP_FINDINGS) == is_ddp]
        if cell.verdict in self.faults:
            return (FOUND, "") if relevant else (MISSED, cell.reason)
        return (FALSE_ALARM, f"{relevant[0].name}: {relevant[0].problem}") if relevant else (QUIET, "")


QUESTIONS = (
    Question("DataParallel, even batch", "stock-dp", 0, (results.ERROR, results.WRONG)),
    Question("DataParallel, ragged batch", "stock-dp", len(ROWS) - 1, results.FAILURES),
    Question("DDP", "stock-ddp", 0, results.FAILURES),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.findings", description=__doc__)
    parser.add_argument("names", nargs="*", help="names or shell patterns (default: all)")
    parser.add_argument("--fresh", action="store_true", help="train under stock torch again")
    parser.add_argument("--results", type=Path, default=CACHE / "findings.jsonl", help="the file to keep")
    options = parser.parse_args()
    patterns, known = options.names or ["*"], {subject.name: subject for subject in subjects()}
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(known, pattern)]:
        parser.error(f"nothing matches {', '.join(unknown)}.")
    warm_up()
    _diagnose(known["bert"])  # imports what all the forks need

    kept = {} if options.fresh else results.load(options.results)
    outcomes: list[list[str]] = []
    for name in dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(known, pattern)):
        if name not in kept or kept[name].excluded:
            kept[name] = _under_stock_torch(known[name])
            results.append(options.results, kept[name])
        if kept[name].excluded:
            print(f"{name}: excluded, {kept[name].excluded}", flush=True)
        else:
            outcomes.append(_judge(known[name], kept[name]))

    columns = list(zip(*outcomes, strict=True))
    print(f"\n| {len(outcomes)} architectures | {' | '.join(each.title for each in QUESTIONS)} |")
    print(f"|---|{'---:|' * len(QUESTIONS)}")
    for outcome in (FOUND, MISSED, QUIET, FALSE_ALARM):
        print(f"| {outcome} | {' | '.join(str(column.count(outcome)) for column in columns)} |")
    return int(not columns or any(map(_falls_short, columns)))


def _under_stock_torch(subject: Subject) -> Result:
    def train(_: int) -> Result:
        # Batch statistics rightly differ on replicas, and would hide whether anything else does.
        jury = Jury(subject, freezes_batch_norm=True)
        return replace(blank, cells={each.title: jury.verdict(each) for each in _STOCK.values()})

    blank = Result(subject.name, subject.kind)
    (result,) = in_processes(train, 1, 6 * LIMIT)
    return replace(blank, excluded=result.message) if isinstance(result, Failure) else result


def _judge(subject: Subject, truth: Result) -> list[str]:
    (findings,) = in_processes(lambda _: _diagnose(subject), 1, LIMIT)
    if isinstance(findings, Failure):
        answers = [(MISSED, f"diagnose raised {findings.message}")] * len(QUESTIONS)
    else:
        answers = [each.outcome(truth, findings[each.step]) for each in QUESTIONS]
    words = (f"{outcome} ({reason})" if reason else outcome for outcome, reason in answers)
    print(f"{subject.name}: {' | '.join(words)}", flush=True)
    return [outcome for outcome, _ in answers]


def _diagnose(subject: Subject) -> dict[int, tuple[ddpfix.Finding, ...]]:
    """By the step whose batch is the example."""
    model, loss = built(Recipe(subject))
    return {
        step: ddpfix.diagnose(model, lambda twin, step=step: loss(twin, batch_for(step, 0, "cpu"))).findings
        for step in {each.step for each in QUESTIONS}
    }


def _falls_short(outcomes: Sequence[str]) -> bool:
    return MISSED in outcomes or outcomes.count(FALSE_ALARM) > MOST_FALSE_ALARMS * len(outcomes)


if __name__ == "__main__":
    sys.exit(main())
