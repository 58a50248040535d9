"""A sweep's results as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from .results import RIGHT, VERDICTS, Result


def line(result: Result) -> str:
    verdicts = " | ".join(cell.verdict for cell in result.cells.values())
    outcome = f"excluded, {result.excluded}" if result.excluded else verdicts
    return f"{result.name} ({result.seconds:.1f} s): {outcome}"


def details(result: Result) -> str:
    cells = (
        f"{title}: {cell.verdict}. {cell.reason}\n{cell.details}" for title, cell in result.cells.items()
    )
    return "\n".join([line(result), *cells, result.details])


def summary(results: Sequence[Result], titles: Sequence[str]) -> str:
    judged = [each for each in results if not each.excluded]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in judged).items())
    minutes = sum(each.seconds for each in results) / 60
    head = f"Simulated GPUs. {len(judged)} judged ({kinds}), {len(results) - len(judged)} excluded."
    return "\n".join(
        [f"{head} {minutes:.1f} minutes of CPU.", "", *_counts(judged, titles), "", *_exceptions(results)]
    )


def _counts(judged: Sequence[Result], titles: Sequence[str]) -> Iterator[str]:
    yield f"| | {' | '.join(titles)} |"
    yield f"|---|{'---:|' * len(titles)}"
    for verdict in VERDICTS:
        counts = (sum(each.cells[title].verdict == verdict for each in judged) for title in titles)
        yield f"| {verdict} | {' | '.join(map(str, counts))} |"


def _exceptions(results: Sequence[Result]) -> Iterator[str]:
    names = defaultdict(list)
    for result in results:
        if result.excluded:
            names[f"Excluded: {result.excluded}"].append(result.name)
        if result.diagnosis_error:
            names[f"diagnose raised {result.diagnosis_error}"].append(result.name)
        for title, cell in result.cells.items():
            if cell.is_ours and cell.verdict != RIGHT:
                names[f"{title}: {cell.verdict} ({cell.reason})"].append(result.name)
    return (f"- {text}: {', '.join(names[text])}" for text in sorted(names))
