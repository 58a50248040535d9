"""What a process hands back after training, and what has to be true of it."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field

import pytest
import torch

import ddpfix
from ddpfix.simulator import count_work

from ..oracle import assert_same_weights, weights_of
from .models import STEPS, Bypass

# Frameworks also reduce losses and flags, and stock DDP a map of the used parameters.
_MOST_NUMBERS_OF_A_NOTE = 8


@dataclass
class Result:
    weights: dict = field(default_factory=dict)
    report: object = None
    exchanges: int = 0  # all-reduces of gradients. These models fit in one bucket.
    devices: set = field(default_factory=set)
    seen: dict = field(default_factory=dict)  # whatever else the test needs

    @property
    def findings(self):
        return {finding.name for finding in self.report.findings}


@contextlib.contextmanager
def observed(model, *, prepared=True):
    """The profiler sees the collectives of torch's C++ reducer, whoever built it."""
    result = Result()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
    with count_work() as work, profile:
        yield result
    result.exchanges = sum(
        event.name() in ("gloo:all_reduce", "nccl:all_reduce")
        and math.prod(event.shapes()[0]) > _MOST_NUMBERS_OF_A_NOTE
        for event in profile.profiler.kineto_results.events()
    )
    result.weights, result.devices = weights_of(model), set(work)
    result.report = ddpfix.report(model) if prepared else None


def assert_trained_right(results, reference, *, steps=STEPS):
    """For two ranks, or for one process with two GPUs."""
    for rank, result in enumerate(results):
        assert_same_weights(result.weights, reference)
        if len(results) == 1:
            assert (result.report.engine, result.devices) == ("DataParallel", {"cuda:0", "cuda:1"})
        else:
            assert (result.report.engine, result.devices) == ("DistributedDataParallel", {f"cuda:{rank}"})
            # In the step where parameters are unfrozen, theirs travel apart from the others.
            most = steps + ("parameters-changed" in result.findings)
            assert steps <= result.exchanges <= most, f"{result.exchanges} exchanges in {steps} steps"


def exchanges_of(kind, micro_steps, place="before"):
    """ddpfix cannot see the `no_sync` of a wrapper that it was not given, and that is never called."""
    return STEPS * micro_steps if kind is Bypass and place != "after" else STEPS


def assert_names_the_fault(results, kind):
    for result in results:
        assert kind.finding in result.findings if kind.finding else not result.findings, str(result.report)


def matrix(*axes, in_ci):
    """Every combination, for `parametrize`. Those that are not `in_ci` are long."""
    combinations = list(itertools.product(*axes))
    assert set(in_ci) <= set(combinations)
    return [pytest.param(*each, marks=() if each in in_ci else pytest.mark.long) for each in combinations]
