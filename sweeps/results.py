"""What a sweep found, and the file that keeps it between runs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

RIGHT = "right"
WARNED = "right, with a warning"
WHOLE = "right, run whole"
RIGHTLY_DIFFERENT = "rightly different"
WRONG_WHEN_RAGGED = "silently wrong on the ragged batch only"
WRONG_BUT_WARNED = "different, with a warning"
ERROR = "error"
WRONG = "silently wrong"
VERDICTS = (RIGHT, WARNED, WHOLE, RIGHTLY_DIFFERENT, WRONG_BUT_WARNED, ERROR, WRONG_WHEN_RAGGED, WRONG)
FAILURES = (ERROR, WRONG_WHEN_RAGGED, WRONG)


@dataclass(frozen=True)
class Cell:
    verdict: str
    reason: str = ""
    details: str = ""  # a traceback, or the findings in full
    is_ours: bool = False


@dataclass
class Result:
    name: str
    kind: str
    excluded: str = ""
    cells: dict[str, Cell] = field(default_factory=dict)  # by the column's title
    diagnosis: list[str] = field(default_factory=list)  # "finding  file:line"
    diagnosis_error: str = ""
    details: str = ""
    seconds: float = 0.0  # of CPU, in all processes

    @property
    def has_failed(self) -> bool:
        ours = (cell.verdict for cell in self.cells.values() if cell.is_ours)
        return bool(self.diagnosis_error) or any(verdict in FAILURES for verdict in ours)

    def in_columns(self, titles: Sequence[str]) -> "Result":
        return replace(self, cells={title: self.cells[title] for title in titles if title in self.cells})

    def settles(self, titles: Sequence[str]) -> bool:
        """Whether a run of these columns may use this result."""
        return not self.excluded and not self.in_columns(titles).has_failed and set(titles) <= set(self.cells)


def load(file: Path) -> dict[str, Result]:
    """A later line replaces an earlier one of the same name, but for the columns that it lacks."""
    results: dict[str, Result] = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        fields = json.loads(line)
        cells = {title: Cell(**cell) for title, cell in fields.pop("cells").items()}
        if fields["name"] in results and not fields["excluded"]:
            cells = results[fields["name"]].cells | cells
        results[fields["name"]] = Result(**fields, cells=cells)
    return results


def append(file: Path, result: Result) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as lines:
        lines.write(json.dumps(asdict(result)) + "\n")
