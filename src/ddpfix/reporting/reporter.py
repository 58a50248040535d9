"""Collects one model's findings as they come, and says each of them once."""

import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

from .debug import current_rank
from .findings import Finding, printable
from .locations import shortened
from .report import Layout, Report, headline

_logger = logging.getLogger("ddpfix")
_MAX_LOGGED = 5


class Reporter:
    """The findings and notes of one model. Any thread may add to it. Only the first rank logs."""

    def __init__(
        self,
        model_name: str,
        *,
        strict: bool = False,
        quiet: bool = False,
        describe: Callable[[], Layout] = Layout,
    ) -> None:
        self.model_name = model_name
        self.strict = strict
        self.quiet = quiet
        self._describe = describe
        # Until a backward pass gives evidence, this is the choice that suits most models.
        self.ddp_kwargs: dict[str, Any] | None = {"find_unused_parameters": True}
        self.ddp_evidence = ""
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._notes: dict[str, None] = {}
        self._announced = False
        self._lock = threading.Lock()  # replicas report from their own threads

    def add(self, finding: Finding, *, is_advice: bool = False) -> None:
        """Record a finding. One that is not patched warns once, or raises every time under `strict`."""
        key = self._key(finding)
        with self._lock:
            is_new = key not in self._findings
            if is_new:
                self._findings[key] = finding
        if self.strict and not finding.patched and not is_advice:
            raise RuntimeError(f"ddpfix (strict=True): {finding}")
        if not is_new or self.quiet:
            return
        if not finding.patched:
            warnings.warn(f"ddpfix: {finding}", stacklevel=2)
        elif self._announced:
            _log(logging.WARNING, f"ddpfix: {_one_line(finding)}")

    def advise(self, finding: Finding) -> None:
        """Like `add`, but it never raises: a script that passed under `strict` has to go on passing."""
        self.add(finding, is_advice=True)

    def revise(self, finding: Finding) -> None:
        """Like `add`, but a finding of the same name and module is replaced, in silence."""
        with self._lock:
            for key, old in self._findings.items():
                if (old.name, old.module) == (finding.name, finding.module):
                    self._findings[key] = finding
                    return
        self.add(finding)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def announce(self) -> None:
        """Log what `prepare` did. Patches made later are logged as they come."""
        self._announced = True
        report = self.report()
        patched = [finding for finding in report.findings if finding.patched]
        if patched:
            lines = [f"  {_one_line(finding)}" for finding in patched[:_MAX_LOGGED]]
            closing = "  print(ddpfix.report(model)) explains each."
            _log(logging.WARNING, "\n".join([headline(report), *lines, closing]))
        elif self._describe() != Layout():
            _log(logging.INFO, headline(report))

    def report(self) -> Report:
        with self._lock:
            findings = tuple(self._findings.values())
        layout = self._describe()
        return Report(
            model=self.model_name,
            engine=layout.engine,
            devices=layout.devices,
            findings=findings,
            notes=tuple(self._notes),
            ddp_kwargs=None if self.ddp_kwargs is None else dict(self.ddp_kwargs),
            ddp_evidence=self.ddp_evidence,
        )

    @staticmethod
    def _key(finding: Finding) -> tuple[object, ...]:
        # A faulty line in a layer that is stacked a hundred times is one finding.
        if finding.file is not None:
            return finding.name, finding.file, finding.line, finding.parameters
        return finding.name, finding.module, finding.problem


def _one_line(finding: Finding) -> str:
    place = f"  {shortened(finding.file)}:{finding.line}" if finding.file else ""
    return printable(f"{finding.name}  {finding.module or '(model)'}{place}")


def _log(level: int, text: str) -> None:
    if current_rank() == "0":
        _logger.log(level, text)
