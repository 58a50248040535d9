"""What `ddpfix verify` found."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

from ...reporting import Finding

ScriptOutcome = Literal["same", "different", "error", "hang", "inconclusive"]


@dataclass(frozen=True)
class Conclusion:
    """An outcome with its reasons. Steps count from 1."""

    outcome: ScriptOutcome
    detail: str = ""
    cause: str | None = None  # a stable name
    explanation: str = ""
    remedy: str = ""
    step: int | None = None
    parameter: str | None = None
    traceback: str = ""  # or where each rank waits
    findings: tuple[Finding, ...] = ()
    output: str = ""  # the end of what a run that failed has printed


@dataclass(frozen=True)
class ScriptVerdict:
    """A conclusion, and what was run to reach it."""

    script: str
    gpus: int
    simulated: bool
    ddp: bool
    steps: int  # that both runs took
    conclusion: Conclusion
    notes: tuple[str, ...]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        return json.dumps({**fields.pop("conclusion"), **fields})
