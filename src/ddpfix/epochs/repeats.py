"""Decides which of a value's rows stand for samples that `shard` repeated. See [Note: Repeated samples]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..reporting import Finding, Rule, calling_line
from .record import LoaderSpans, Span, SpansByLoader

REPEATED_SAMPLES = Rule(
    name="repeated-samples",
    what="A result of `gather`, `mean` or `sync_batch_norm` includes samples that `shard` repeated to even "
    "out the ranks.",
    why="Once they are averaged or reshaped with other samples, they cannot be told apart, and count twice.",
    example="for x, y in loader:\n    total += loss_of(x, y) * len(y)\n    count += len(y)\n"
    "ddpfix.mean(total / count, weight=count)",
    remedy="Call `ddpfix.gather` inside the loop, on tensors with one row for each sample. For training, "
    "give the loaders drop_last=True.",
    patched=False,
)

_NO_REPEATS, _ONLY_REPEATS = Span(1, ()), Span(1, (0,))


class _LoaderCandidates(NamedTuple):
    """A loader that the value may come from."""

    is_plausible: bool
    unasked_repeats: int
    candidates: list[list[Span]]  # the likeliest first, each with one span for each rank

    def matching(self, lengths: Sequence[float], place_in_list: tuple[int, int] | None) -> list[Span] | None:
        for spans in self.candidates:
            if spans[0].place_in_list in (None, place_in_list) and all(
                span.samples == length for span, length in zip(spans, lengths, strict=True)
            ):
                return spans
        return None

    def current(self) -> list[Span] | None:
        """The batch that the line is known to be at."""
        is_known = self.candidates and all(span.is_current for span in self.candidates[0])
        return self.candidates[0] if is_known else None


class Repeats:
    """For one call of `function`. It decides from what all ranks have sent, so that all decide alike."""

    def __init__(
        self, by_rank: Sequence[SpansByLoader], function: str, advise: Callable[[Finding], None]
    ) -> None:
        self._function, self._advise, self._ranks = function, advise, len(by_rank)
        self._sources: list[_LoaderCandidates] = []
        for loader_id in by_rank[0]:
            if all(loader_id in each for each in by_rank):
                self._add([LoaderSpans._make(each[loader_id]) for each in by_rank])

    def _add(self, by_rank: list[LoaderSpans]) -> None:
        first = by_rank[0]
        for rank, other in enumerate(by_rank):
            numbers = first.shared_number, other.shared_number
            if None not in numbers and numbers[0] != numbers[1]:
                raise RuntimeError(
                    f"ddpfix: at {self._function}, rank 0 is in iteration {numbers[0]} over a sharded loader "
                    f"and rank {rank} is in iteration {numbers[1]}, so their samples overlap. To look at a "
                    "batch on one rank only, use the original loader."
                )
        if all(len(each.spans) == len(first.spans) for each in by_rank):
            columns = zip(*(each.spans for each in by_rank), strict=True)
            candidates = [list(map(Span._make, column)) for column in columns]
            unasked = sum(each.unasked_repeats for each in by_rank)
            self._sources.append(_LoaderCandidates(first.is_plausible, unasked, candidates))

    def counts_samples(self, lengths: Sequence[int], place_in_list: tuple[int, int] | None = None) -> bool:
        """Whether these are the ranks' numbers of samples in some batches."""
        return any(source.matching(lengths, place_in_list) for source in self._sources)

    def rows_to_keep(
        self, lengths: Sequence[int], place_in_list: tuple[int, int] | None = None
    ) -> list[list[range]]:
        """For each rank, the runs of rows that stand for samples of its own."""
        if place_in_list is not None and self._is_earlier_batch(lengths, place_in_list):
            spans = [_NO_REPEATS] * self._ranks
        else:
            spans = self._matching(lengths, place_in_list) or self._whole_ranks()
        return [
            [] if span.is_all_repeats else _runs_between(span.repeats, length)
            for span, length in zip(spans, lengths, strict=True)
        ]

    def weights_to_keep(self, weights: Sequence[float], are_counts: bool) -> dict[int, float]:
        """By rank, without the ranks whose values come from repeats alone."""
        spans = self._matching(weights, None) if are_counts else None
        spans = self._without_rows(spans) if spans else self._whole_ranks()
        return {rank: weights[rank] for rank, span in enumerate(spans) if not span.is_all_repeats}

    def _is_earlier_batch(self, lengths: Sequence[int], place_in_list: tuple[int, int]) -> bool:
        """Whether this is an item before the last in a list with one item for each batch of an epoch."""
        index, items = place_in_list
        is_such_a_list = any(
            source.unasked_repeats and spans[0].place_in_list == (items - 1, items)
            for source in self._sources
            for spans in source.candidates
        )
        return is_such_a_list and index < items - 1 and not self.counts_samples(lengths)

    def _matching(self, lengths: Sequence[float], place_in_list: tuple[int, int] | None) -> list[Span] | None:
        found = [
            (source, spans) for source in self._sources if (spans := source.matching(lengths, place_in_list))
        ]
        if not found:
            return None
        plausible = [spans for source, spans in found if source.is_plausible]
        return self._agreed(
            [spans for spans in plausible if spans[0].is_current] or plausible or [found[0][1]]
        )

    def _whole_ranks(self) -> list[Span]:
        """For a value with no row for each sample: the ranks that have nothing but repeats."""
        plausible = [source for source in self._sources if source.is_plausible]
        none = [_NO_REPEATS] * self._ranks
        for source in plausible:
            if source.unasked_repeats:
                self._warn(source.unasked_repeats, "that shard repeated in the loop before it")
        batches = [source.current() for source in plausible]
        return self._agreed([self._without_rows(each) if each else none for each in batches] or [none])

    def _without_rows(self, spans: list[Span]) -> list[Span]:
        if count := sum(len(span.repeats) for span in spans if not span.is_all_repeats):
            self._warn(count, "that shard repeated")
        return [_ONLY_REPEATS if span.is_all_repeats else _NO_REPEATS for span in spans]

    def _agreed(self, by_loader: list[list[Span]]) -> list[Span]:
        """Where the loaders disagree, nothing is left out, so that no real sample is lost."""
        agreed = []
        for first, *others in zip(*by_loader, strict=True):
            if all(other.repeats == first.repeats for other in others):
                agreed.append(first)
            else:
                count = max(len(span.repeats) for span in (first, *others))
                self._warn(count, "that shard repeated in one of several loaders that are read together")
                agreed.append(_NO_REPEATS)
        return agreed

    def _warn(self, count: int, which: str) -> None:
        problem = f"{self._function} could not leave out {count} sample(s) {which}."
        action = "if the value comes from them, they count twice."
        self._advise(REPEATED_SAMPLES.finding("", calling_line(), problem=problem, action=action))


def _runs_between(positions: Sequence[int], length: int) -> list[range]:
    starts, stops = (0, *(position + 1 for position in positions)), (*positions, length)
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
