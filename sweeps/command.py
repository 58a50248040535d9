"""The command line that the sweeps share."""

import argparse
import fnmatch
import gc
import logging
import multiprocessing
import resource
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import ddpfix

from . import CACHE, results, summary
from .columns import COLUMNS, LIMIT, Column
from .judging import judge
from .processes import Failure, in_processes
from .results import Result
from .subject import Subject

_SUBJECT_LIMIT = 2 * LIMIT * len(COLUMNS)
_USUAL = [each for each in COLUMNS if each.gpus < 4]
_CHOICES = {
    **{each.name: [each] for each in COLUMNS},
    "all": _USUAL,
    "ddpfix": [each for each in _USUAL if each.is_ours],
    "one-process": [each for each in _USUAL if each.is_ours and each.ranks == 1],
    "stock": [each for each in COLUMNS if not each.is_ours],
    "none": [],
}


def main(title: str, subjects: Sequence[Subject]) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m sweeps.{title}")
    parser.add_argument("names", nargs="*", help="names, kinds or shell patterns (default: all)")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--fresh", action="store_true", help="rerun those that passed before, too")
    parser.add_argument("--columns", type=_columns, default="all", help=f"some of {','.join(_CHOICES)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to train at once")
    parser.add_argument("--details", action="store_true", help="print findings and tracebacks")
    parser.add_argument("--rounding", action="store_true", help="make the GPUs round by batch size")
    parser.add_argument("--results", type=Path, help="the file to keep")
    options = parser.parse_args()
    options.results = options.results or CACHE / f"{title}{'-rounding' * options.rounding}.jsonl"
    if unknown := [name for name in options.names if not any(_matches(each, name) for each in subjects)]:
        parser.error(f"nothing matches {', '.join(unknown)}. --list prints the names.")
    chosen = [each for each in subjects if any(_matches(each, name) for name in options.names or ["*"])]
    if options.list:
        print("\n".join(f"{each.name}  ({each.kind})" for each in chosen))
        return 0
    warm_up()
    columns = [replace(each, rounds_by_batch=options.rounding) for each in options.columns]
    titles = [each.title for each in columns]
    known = {} if options.fresh else results.load(options.results)
    due = [each for each in chosen if not (each.name in known and known[each.name].settles(titles))]
    _judge_all(due, columns, options.results, options.jobs)
    known = results.load(options.results)
    found = [known[each.name].in_columns(titles) for each in chosen]
    if options.details:
        print(*map(summary.details, found), sep="\n")
    print(f"\n{summary.summary(found, titles)}")
    return int(any(each.has_failed for each in found) or all(each.excluded for each in found))


def _columns(names: str) -> list[Column]:
    if unknown := set(names.split(",")) - _CHOICES.keys():
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(_CHOICES)}")
    return [each for each in COLUMNS if any(each in _CHOICES[name] for name in names.split(","))]


def _matches(subject: Subject, pattern: str) -> bool:
    return subject.kind == pattern or fnmatch.fnmatchcase(subject.name, pattern)


def warm_up() -> None:
    """Whatever is imported on first use is imported once, before the forks."""
    warnings.simplefilter("ignore")  # the reports hold ours
    logging.disable(logging.ERROR)
    ddpfix.diagnose(nn.Linear(2, 2), lambda model: model(torch.ones(4, 2)).sum())
    with ddpfix.simulate(gpus=2):
        model = ddpfix.prepare(nn.Linear(2, 2).cuda())
        model(torch.ones(4, 2).cuda()).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    gc.freeze()  # a collection would write to every page that the forks share


def _judge_all(due: Sequence[Subject], columns: Sequence[Column], file: Path, jobs: int) -> None:
    taken = multiprocessing.get_context("fork").Value("i", 0)

    def work(_: int) -> None:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(due):
                return
            result = _judge_apart(due[index], columns)
            with taken.get_lock():
                results.append(file, result)
                print(summary.line(result), flush=True)

    for failure in filter(None, in_processes(work, jobs, _SUBJECT_LIMIT * (len(due) + 1))):
        raise RuntimeError(f"a worker failed: {failure.message}\n{failure.traceback}")


def _judge_apart(subject: Subject, columns: Sequence[Column]) -> Result:
    before = _seconds_of_children()
    (result,) = in_processes(lambda _: judge(subject, columns), 1, _SUBJECT_LIMIT)
    if isinstance(result, Failure):
        result = Result(subject.name, subject.kind, diagnosis_error=result.message, details=result.traceback)
        result.excluded = f"the sweep itself failed: {result.diagnosis_error}"
    result.seconds = _seconds_of_children() - before
    return result


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
