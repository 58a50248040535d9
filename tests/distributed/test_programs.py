"""Random programs on three ranks: every step's gradients, None included, are those of one process."""

import logging

import pytest

from ..ranks import run_ranks
from .programs import run_program

RANKS = 3


def differences(seeds, limit):
    def run_all(rank):
        logging.getLogger("ddpfix").setLevel(logging.ERROR)
        found = []
        for seed in seeds:
            try:
                found.append(run_program(seed, rank, RANKS))
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
        return [difference for difference in found if difference]

    return [each for found in run_ranks(run_all, ranks=RANKS, group=30, limit=limit) for each in found]


def test_random_programs():
    assert differences(range(15), limit=120) == []


@pytest.mark.long
@pytest.mark.parametrize("first", range(100, 600, 50))
def test_many_random_programs(first):
    assert differences(range(first, first + 50), limit=280) == []
