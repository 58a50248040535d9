"""Ratios of process time, taken by alternating within one run so that a busy machine affects both sides."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def process_seconds(action: Callable[[], object]) -> float:
    """CPU time of all this process's threads."""
    start = time.process_time()
    action()
    return time.process_time() - start


def alternate(
    actions: Mapping[str, Callable[[], object]],
    rounds: int,
    warm_up: int = 1,
    clock: Callable[[Callable[[], object]], float] = process_seconds,
) -> dict[str, list[float]]:
    """Each action's time in each round. The order rotates, since the first one finds colder caches."""
    names = list(actions)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(warm_up + rounds):
        start = number % len(names)
        order = names[start:] + names[:start]
        for name in reversed(order) if number // len(names) % 2 else order:
            seconds = clock(actions[name])
            if number >= warm_up:
                times[name].append(seconds)
    return times


def median_ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """The median over the rounds of `times` to `baseline`."""
    return statistics.median(own / other for own, other in zip(times, baseline, strict=True))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned text. Floats get two decimals, and None a dash."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
    return "\n".join("  ".join(line) for line in lines)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
