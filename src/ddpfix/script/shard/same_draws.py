"""Makes a stream draw the same random numbers on every rank, so that all read its samples in one order.

The ranks' global generators part as soon as dropout runs on slices of different sizes, or the script seeds
them by rank.
"""

import contextlib
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import IterableDataset

from ...reporting import calling_line
from ...utils import random_state
from ..rules import DATASETS_DIFFER, advise
from .fingerprint import whole_digest
from .first_rank import from_first_rank


class FollowingStream(IterableDataset[Any]):
    """One iteration over a stream that is read in this process, under the first rank's random state.

    `key` names the iteration alike on all ranks. `step` is the number of samples in a whole batch.
    `keeps_drawing`: if False, only the first batch is read that way, since a stream may shuffle as it starts.
    """

    def __init__(self, dataset: Any, key: str, step: int, keeps_drawing: bool) -> None:
        self._dataset, self._key, self._step, self._keeps_drawing = dataset, key, step, keeps_drawing

    def __iter__(self) -> Iterator[Any]:
        samples, last = chain.from_iterable([self._dataset]), None  # `iter` may draw too, so it is put off
        for number in count() if self._keeps_drawing else range(1):
            states, expected = from_first_rank(f"{self._key}/{number}", (random_state.host_states(), last))
            if last != expected:
                _warn_of_other_samples()
            with random_state.borrowed(states):
                batch = list(islice(samples, self._step))
            last = whole_digest(batch[0]) if batch else None
            yield from batch
            if len(batch) < self._step:
                return
        yield from samples


def _warn_of_other_samples() -> None:
    problem = (
        "The ranks' streams began alike, and now give different samples. The stream draws from a generator "
        "that another thread uses too, or from one that differs between the ranks."
    )
    finding = DATASETS_DIFFER.finding(
        "",
        calling_line(),
        problem=problem,
        action="some samples are seen twice, and others never.",
        fix="Give the stream a generator of its own, seeded alike on every rank, as in random.Random(0).",
    )
    advise(finding)


@contextlib.contextmanager
def draws_set_aside() -> Iterator[None]:
    """For a worker's `collate_fn`, which may draw more numbers for one rank's slice than for another's.

    A generator that the block has used goes on from a seed that depends only on its state before the block.
    """
    generators = random_state.global_generators()
    before = list(map(random_state.digest, generators))
    yield
    for generator, digest in zip(generators, before, strict=True):
        if random_state.digest(generator) != digest:
            random_state.reseed(generator, digest)
