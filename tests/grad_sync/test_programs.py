"""Random programs on three ranks: every step's gradients, None included, are those of one process."""

import logging

import pytest

from ..ranks import run_ranks
from .programs import first_difference, gradients_in_one_process, gradients_on_rank

RANKS = 3


def run_programs(rank, seeds, folder):
    logging.getLogger("ddpfix").setLevel(logging.ERROR)
    gradients = {}
    for seed in seeds:
        try:
            gradients[seed] = gradients_on_rank(seed, folder)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return gradients


def differences(seeds, folder, limit):
    by_rank = run_ranks(run_programs, seeds, folder, ranks=RANKS, group=60, limit=limit)
    found = []
    for seed in seeds:
        expected = gradients_in_one_process(seed, RANKS)
        for rank, gradients in enumerate(by_rank):
            if difference := first_difference(gradients[seed], expected):
                found.append(f"seed {seed}, rank {rank}, {difference}")
    return found


def test_random_programs(tmp_path):
    assert differences([*range(15), 672, 1274], tmp_path, limit=280) == []


@pytest.mark.long
@pytest.mark.parametrize("first", range(100, 2100, 50))
def test_many_random_programs(first, tmp_path):
    assert differences(range(first, first + 50), tmp_path, limit=280) == []
