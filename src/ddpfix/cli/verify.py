"""`ddpfix verify`."""

import signal
import sys
import textwrap
from argparse import Namespace
from functools import partial

import torch

from ..reporting import Finding, Location
from ..reporting.findings import printable
from ..reporting.locations import quoted
from ..simulator import why_unavailable
from ..verification.launching import clean_environment
from ..verification.scripts.judging import ScriptJob, verify_script
from ..verification.scripts.verdict import ScriptVerdict
from .scripts import python_arguments, simulation_variables, startup_variables
from .terminal import BOLD, GREEN, RED, YELLOW, CommandError, say, show, styled

_STATUSES = {"same": 0, "different": 1, "error": 1, "hang": 1, "inconclusive": 2}
_STYLES = (GREEN, RED, YELLOW)


def run(arguments: Namespace) -> int:
    command, gpus = python_arguments(arguments), arguments.gpus
    if gpus < 2:
        raise CommandError("verify compares one GPU with several, so --gpus has to be 2 or more.")
    simulated = torch.cuda.device_count() < gpus
    if simulated and "needs torch" in (reason := why_unavailable() or ""):
        raise CommandError(f"there are fewer than {gpus} real GPUs here, and {reason}")
    job = ScriptJob(
        command,
        gpus,
        arguments.ddp,
        arguments.steps,
        simulated,
        environment=partial(_environment, simulated),
        show=partial(_show_progress, arguments.steps),
    )
    say(f"{job.script} really runs, up to step {job.steps}, on {_gpus(gpus, simulated)} and then on one")
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the runs end
    try:
        verdict = verify_script(job)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if verdict.conclusion.output.strip():
        say("the end of the script's output:")
        print(verdict.conclusion.output.rstrip(), end="\n\n", file=sys.stderr, flush=True)
    show(verdict.to_json() if arguments.format == "json" else _text(verdict))
    return _STATUSES[verdict.conclusion.outcome]


def _environment(simulated: bool, gpus: int) -> dict[str, str]:
    own = simulation_variables(gpus) if simulated else startup_variables()
    return {**clean_environment(gpus, simulated), **own}


def _show_progress(steps: int, run: str, step: int) -> None:
    if not step:
        say(f"running on {run}")
    elif sys.stderr.isatty():
        print(f"ddpfix: step {step} of {steps}", end="\r", file=sys.stderr, flush=True)


def _gpus(count: int, simulated: bool) -> str:
    return f"{count} {'simulated' if simulated else 'real'} GPUs"


def _finding_text(finding: Finding) -> str:
    """Without what `prepare` does about it, since the script may not call that."""
    line = Location(finding.file, finding.line) if finding.file and finding.line else None
    place = quoted(line) if line else finding.module or "the model"
    return f"{place}\n  {finding.problem}\n  To fix it for good: {finding.fix}"


def _text(verdict: ScriptVerdict) -> str:
    conclusion = verdict.conclusion
    word = "cannot tell" if conclusion.outcome == "inconclusive" else conclusion.outcome
    gpus = _gpus(verdict.gpus, verdict.simulated) + (", one rank to each" if verdict.ddp else "")
    headline = (
        f"{styled(word, _STYLES[_STATUSES[conclusion.outcome]])}: {printable(verdict.script)} on {gpus}"
    )
    detail = conclusion.detail or f"every gradient and weight is as on one GPU, over {verdict.steps} steps"
    parts = [
        (
            "",
            f"At step {conclusion.step}, {detail}."
            if conclusion.step
            else f"{detail[0].upper()}{detail[1:]}.",
        ),
        ("", conclusion.traceback),
        *((f"{each.name}: ", _finding_text(each)) for each in conclusion.findings),
        ("Likely cause: ", conclusion.explanation),
        ("Remedy: ", conclusion.remedy),
        *(("Note: ", note) for note in verdict.notes),
    ]
    lines = [
        (label and styled(label, BOLD)) + "\n".join(map(printable, text.split("\n")))
        for label, text in parts
        if text
    ]
    return "\n".join([headline, "", textwrap.indent("\n".join(lines), "  ")])
