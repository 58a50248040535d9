"""What `verify` returns."""

from dataclasses import dataclass
from typing import Literal

from ..reporting.findings import printable

EngineName = Literal["DataParallel", "DistributedDataParallel"]
Library = Literal["stock", "ddpfix"]
Outcome = Literal["same", "different", "error", "hang", "inconclusive"]

_WORDING = {"same": "same weights", "different": "silently different", "inconclusive": "cannot tell"}
_LONGEST_DETAIL = 200


@dataclass(frozen=True)
class Run:
    """How training on several GPUs ended, beside training on one device."""

    library: Library
    engine: EngineName
    outcome: Outcome
    step: int | None = None  # the index of the first step that went wrong
    parameter: str | None = None  # the first that differs
    detail: str = ""
    traceback: str = ""

    def _result(self) -> str:
        text = _WORDING.get(self.outcome, self.outcome)
        if self.step is not None:
            text += f" at step {self.step}"
        detail = " ".join(self.detail.split())
        if len(detail) > _LONGEST_DETAIL:
            detail = detail[:_LONGEST_DETAIL] + "..."
        return f"{text}: {detail}" if detail else text


@dataclass(frozen=True, repr=False)
class Verdict:
    """True when both of ddpfix's runs trained as one device does. It prints as a table."""

    model: str
    gpus: int
    simulated: bool
    runs: tuple[Run, ...]
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return {run.outcome for run in self.runs if run.library == "ddpfix"} == {"same"}

    def __repr__(self) -> str:  # and not __str__, since pytest and notebooks show this one
        gpus = f"{self.gpus} {'simulated' if self.simulated else 'real'} GPUs"
        answer = "trains as on one device" if self else "is NOT shown to train as on one device"
        lines = [f"ddpfix: {self.model} on {gpus} {answer} after prepare", ""]
        lines += [f"  {run.library:<8}{run.engine:<25}{run._result()}" for run in self.runs]
        if self.notes:
            lines += ["", *(f"  Note: {note}" for note in self.notes)]
        return "\n".join(map(printable, lines))
