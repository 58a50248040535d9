"""Leaves the samples that `shard` repeated out of one call's result. See [Note: Repeated samples]."""

from collections.abc import Sequence

from ..epochs.record import Span, SpansByLoader
from .peers import Peers
from .rules import REPEATED_SAMPLES, advise


class Repeats:
    """Decides from what all ranks have sent, so that all decide alike."""

    def __init__(self, peers: Peers, by_rank: Sequence[SpansByLoader]) -> None:
        self._peers = peers
        self._candidates: list[list[Span]] = []  # each has one span for each rank
        for loader_id in by_rank[0]:
            if all(loader_id in each for each in by_rank):
                numbers, spans = zip(*(each[loader_id] for each in by_rank), strict=True)
                self._check_same_epoch(numbers)
                if len(set(map(len, spans))) == 1:
                    self._candidates += [list(map(Span._make, each)) for each in zip(*spans, strict=True)]

    def rows_to_keep(
        self, lengths: Sequence[int], place_in_list: tuple[int, int] | None
    ) -> list[list[range]]:
        """For each rank, the runs of rows that stand for samples of its own."""
        if spans := self._matching(lengths, place_in_list):
            return [_runs_between(span.repeats, span.samples) for span in spans]
        own = self._ranks_with_own_samples()
        return [[range(length)] if length and rank in own else [] for rank, length in enumerate(lengths)]

    def weights_to_keep(self, weights: Sequence[float]) -> dict[int, float]:
        """By rank, without the ranks whose values come from repeats alone."""
        spans = self._matching(weights, None) if set(weights) != {1} else None
        own = self._ranks_with_own_samples() if spans is None else self._not_all_repeats(spans)
        return {rank: weights[rank] for rank in own}

    def _matching(self, lengths: Sequence[float], place_in_list: tuple[int, int] | None) -> list[Span] | None:
        for spans in self._candidates:
            if spans[0].place_in_list in (None, place_in_list) and all(
                span.samples == length for span, length in zip(spans, lengths, strict=True)
            ):
                return spans
        return None

    def _ranks_with_own_samples(self) -> list[int]:
        if self._candidates and all(span.is_current for span in self._candidates[0]):
            return self._not_all_repeats(self._candidates[0])
        return list(range(self._peers.size))

    def _not_all_repeats(self, spans: list[Span]) -> list[int]:
        if count := sum(len(span.repeats) for span in spans if len(span.repeats) < span.samples):
            problem = f"{self._peers.function} could not leave out {count} sample(s) that shard repeated."
            finding = REPEATED_SAMPLES.finding(
                "", self._peers.line, problem=problem, action="they count twice."
            )
            advise(finding)
        return [rank for rank, span in enumerate(spans) if len(span.repeats) < max(span.samples, 1)]

    def _check_same_epoch(self, numbers: Sequence[int | None]) -> None:
        for rank, number in enumerate(numbers):
            if number != numbers[0] and None not in (number, numbers[0]):
                raise RuntimeError(
                    f"ddpfix: at {self._peers.where}, rank 0 is in iteration {numbers[0]} over a sharded "
                    f"loader and rank {rank} is in iteration {number}, so their samples overlap. To look at "
                    "a batch on one rank only, use the original loader."
                )


def _runs_between(positions: Sequence[int], length: int) -> list[range]:
    starts, stops = (0, *(position + 1 for position in positions)), (*positions, length)
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
