"""Colour, progress and errors."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from ..reporting import Report
from ..reporting.findings import printable
from ..reporting.tracebacks import users_traceback

BOLD, RED, GREEN, YELLOW = "1", "1;31", "32", "33"
_LABELS = {"Patched:": GREEN, "Warning:": YELLOW, "To fix it for good:": BOLD}
_LONG_WORK_SECONDS = 10


class CommandError(Exception):
    """Why the command could not do its job. Raise it `from` an exception of the user's to show that too."""


def styled(text: str, style: str, stream: TextIO | None = None) -> str:
    is_terminal = (stream or sys.stdout).isatty() and os.environ.get("TERM") != "dumb"
    return f"\x1b[{style}m{text}\x1b[0m" if is_terminal and not os.environ.get("NO_COLOR") else text


def show(text: str = "") -> None:
    """Print, even where the output's encoding lacks a character of some name."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_report(report: Report) -> None:
    styles = {**_LABELS, **{finding.name: RED for finding in report.findings}}
    opening = re.compile(rf"^( +)({'|'.join(map(re.escape, styles))})(?= )", re.MULTILINE)
    headline, newline, rest = str(report).partition("\n")
    show(styled(headline, BOLD) + newline + opening.sub(lambda m: m[1] + styled(m[2], styles[m[2]]), rest))


def show_error(error: CommandError) -> None:
    if error.__cause__ is not None:
        print(users_traceback(error.__cause__), end="\n\n", file=sys.stderr)
    print(f"{styled('ddpfix: error:', RED, sys.stderr)} {printable(str(error))}", file=sys.stderr)


def say(text: str) -> None:
    print(f"ddpfix: {printable(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(work: str) -> Iterator[None]:
    """Name the work at once on a terminal. In a log too, once it has taken long."""
    done = threading.Event()

    def remind() -> None:
        seconds = 0
        while not done.wait(_LONG_WORK_SECONDS):
            seconds += _LONG_WORK_SECONDS
            say(f"{work} ({seconds} s)")

    if sys.stderr.isatty():
        say(f"{work} ...")
    reminder = threading.Thread(target=remind, daemon=True)
    reminder.start()
    try:
        yield
    finally:
        done.set()
        reminder.join()


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Whatever the user's code prints, from Python, C or a subprocess, must not get into the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
