"""Notices that a stream which seemed to split itself gives every rank the same samples in another order."""

from collections.abc import Sequence

from ..peers import Peers
from ..rules import DATASETS_DIFFER, advise

MAX_COMPARED = 2048  # samples of each rank
_MIN_SHARED = 4


class Overlap:
    """The digests of the first two ranks' first samples.

    Equal samples may occur by nature, but then about as often within a rank as between two.
    """

    def __init__(self) -> None:
        self._digests: tuple[list[int], list[int]] = [], []
        self._is_judged = False

    def add(self, peers: Peers, by_rank: Sequence[Sequence[int]], has_ended: bool) -> None:
        if self._is_judged:
            return
        for digests, new in zip(self._digests, by_rank, strict=False):
            digests += new
        if has_ended or len(self._digests[0]) >= MAX_COMPARED:
            self._is_judged = True
            self._judge(peers)

    def _judge(self, peers: Peers) -> None:
        first, second = map(set, self._digests)
        shared, within = len(first & second), sum(map(len, self._digests)) - len(first) - len(second)
        if shared >= _MIN_SHARED * (1 + within):
            problem = (
                f"The ranks' streams begin differently, but ranks 0 and 1 have both read {shared} of the "
                "same samples. So the stream does not split itself, and is shuffled differently on each rank."
            )
            remedy = "Seed the stream's own generator alike on every rank, as in np.random.default_rng(0)."
            action = "every rank reads all of it."
            advise(DATASETS_DIFFER.finding("", peers.line, problem=problem, action=action, fix=remedy))
