"""The report that users read, as text and as JSON."""

import json
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from .findings import Finding, printable

DATA_PARALLEL, DDP = "DataParallel", "DistributedDataParallel"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


class Layout(NamedTuple):
    """The engine and the devices, as the report names them."""

    engine: str = "none"
    devices: str = "one device"


@dataclass(frozen=True)
class Report:
    """What was patched and chosen for one model, and what was seen since."""

    model: str
    engine: str  # "none", "DataParallel" or "DistributedDataParallel"
    devices: str
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]  # decisions and limits, which are not faults
    ddp_kwargs: dict[str, Any] | None  # what stock DDP needs; None where no flags will do
    ddp_evidence: str

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        return json.loads(self.to_json())

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, default=str)

    def __repr__(self) -> str:  # and not __str__, since pytest and notebooks show this one
        paragraphs = [str(finding) for finding in self.findings]
        paragraphs += [f"Note: {printable(note)}" for note in self.notes]
        if self.ddp_evidence:
            kwargs = "no flags will do" if self.ddp_kwargs is None else self.ddp_kwargs
            paragraphs.append(f"ddp_kwargs: {kwargs}\n  {printable(self.ddp_evidence)}")
        return "\n\n".join([headline(self), *(textwrap.indent(text, "  ") for text in paragraphs)])


def headline(report: Report) -> str:
    patches = sum(finding.patched for finding in report.findings)
    warnings = len(report.findings) - patches
    counts = [_count(patches, "patch", "patches")] if patches else []
    counts += [_count(warnings, "warning", "warnings")] if warnings else []
    devices = f" on {report.devices}" if report.devices else ""
    engine = "" if report.engine == "none" else f" ({report.engine})"
    return printable(f"ddpfix: {report.model}{devices}{engine}, {', '.join(counts) or 'no findings'}")
