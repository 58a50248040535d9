"""Of the ranks that have a warning, one shows it."""

import contextlib
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import ddpfix
from ddpfix.reporting.warning import warn

from ..ranks import run_ranks


def _ignore(folder):
    warnings.simplefilter("ignore")


def _discard(folder):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _keep_apart(folder):
    sys.stderr = open(folder / "rank.log", "w")  # noqa: SIM115


def _capture(folder):
    warnings.showwarning = lambda *_: None


def _shown(function):
    """What Python would print of the warnings that `function` gives."""
    with warnings.catch_warnings(record=True) as caught:
        function()
    return [str(each.message) for each in caught if each.category is UserWarning]


def test_once_for_the_job_and_nothing_is_hidden(tmp_path):
    def train():
        model = ddpfix.prepare(torch.nn.Linear(2, 2))
        for step in range(4):
            model(torch.full((4, 2), float(step))).sum().backward()
        assert [each.name for each in ddpfix.report(model).findings] == ["identical-batches"]

    def after_a_silenced_rank(rank):
        for silence in _ignore, _discard, _keep_apart, _capture:
            if rank == 1:
                with warnings.catch_warnings(record=True), contextlib.redirect_stderr(sys.stderr):
                    silence(tmp_path)
                    warn(silence.__name__)
            dist.barrier()
            if rank == 0:
                warn(silence.__name__)

    def run(rank):
        with warnings.catch_warnings(record=True), pytest.raises(UserWarning):
            warnings.simplefilter("error")
            warn("an error on every rank, or the others would wait")
        of_two_models = _shown(train) + _shown(train)
        return (
            of_two_models,
            _shown(lambda: warn(f"rank {rank}")),
            _shown(lambda: after_a_silenced_rank(rank)),
        )

    first, second = run_ranks(run, group=True)
    assert [text.split()[1] for text in first[0] + second[0]] == ["identical-batches"] * 2
    assert (first[1], second[1]) == (["rank 0"], ["rank 1"])
    assert first[2] == ["_ignore", "_discard", "_keep_apart", "_capture"]
