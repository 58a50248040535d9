"""Collects one model's findings as they come, and says each of them once."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .debug import current_rank
from .findings import Finding, printable
from .locations import Location, calling_line, shortened, users_line
from .report import DATA_PARALLEL, Layout, Report, headline
from .warning import warn

_logger = logging.getLogger("ddpfix")
_MAX_LOGGED = 5

_Key = tuple[object, ...]


class Reporter:
    """The findings and notes of one model. Any thread may add to it. Only the first rank logs."""

    def __init__(
        self,
        model_name: str,
        *,
        strict: bool = False,
        quiet: bool = False,
        describe: Callable[[], Layout] = Layout,
        engine_of: Mapping[str, str] | None = None,
    ) -> None:
        """`engine_of` has the engine that a kind of finding arises under, where there is only one."""
        self.model_name = model_name
        self.strict = strict
        self.quiet = quiet
        self._describe, self._engine_of = describe, engine_of or {}
        # Until a backward pass gives evidence, this is the choice that suits most models.
        self.ddp_kwargs: dict[str, Any] | None = {"find_unused_parameters": True}
        self.ddp_evidence = ""
        self._findings: dict[_Key, Finding] = {}
        self._foreseen: set[_Key] = set()  # the patches that no call has needed yet
        self._withheld: set[_Key] = set()  # those of them that are not logged while there is one device
        self._notes: dict[str, None] = {}
        self._announced = False
        self._line_of_prepare: Location | None = None
        self._lock = threading.Lock()  # replicas report from their own threads

    def add(self, finding: Finding, *, is_advice: bool = False) -> None:
        """Record a finding. One that is not patched warns once, or raises every time under `strict`."""
        key = self._key(finding)
        with self._lock:
            is_new = key not in self._findings or key in self._withheld
            self._findings.setdefault(key, finding)
            self._foreseen.discard(key)
            self._withheld.discard(key)
        if self.strict and not finding.patched and not is_advice:
            raise RuntimeError(f"ddpfix (strict=True): {finding}")
        if not is_new or self.quiet:
            return
        if not finding.patched:
            about = Location(finding.file, finding.line or 0) if finding.file else None
            warn(f"ddpfix: {finding}", about, self._line_of_prepare, subject=(self.model_name, key))
        elif self._announced:
            _log(logging.WARNING, f"ddpfix: {_one_line(finding)}")

    def foresee(self, finding: Finding) -> None:
        """Like `add`, for what inspection or an example shows: the engine in use may never need the patch."""
        if not finding.patched:
            return self.add(finding)
        key = self._key(finding)
        with self._lock:
            if key not in self._findings:
                self._findings[key] = finding
                self._foreseen.add(key)
                if self._announced:
                    self._withheld.add(key)

    def withdraw_foreseen(self, is_doubtful: Callable[[Finding], bool]) -> list[Finding]:
        """Remove and return those of the foreseen findings that no call has confirmed and that match."""
        with self._lock:
            keys = [
                key for key, each in self._findings.items() if key in self._foreseen and is_doubtful(each)
            ]
            self._foreseen.difference_update(keys)
            return [self._findings.pop(key) for key in keys]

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
        self._announced, self._line_of_prepare = True, users_line() or calling_line()
        is_one_device = self._describe() == Layout()
        with self._lock:
            self._withheld = set(self._foreseen) if is_one_device else set()
            patched = [
                each for key, each in self._findings.items() if each.patched and key not in self._withheld
            ]
        if patched:
            self._log_patches(patched)
        elif not is_one_device:
            _log(logging.INFO, headline(self.report()))

    def after_call(self) -> None:
        """Log the patches that were withheld, if the call has put the model on several devices."""
        if self._withheld and self._describe() != Layout():
            with self._lock:
                due = [each for key, each in self._findings.items() if key in self._withheld]
                self._withheld = set()
            if due:
                self._log_patches(due)

    def _log_patches(self, findings: list[Finding]) -> None:
        lines = [f"  {_one_line(finding)}" for finding in findings[:_MAX_LOGGED]]
        closing = "  print(ddpfix.report(model)) explains each."
        _log(logging.WARNING, "\n".join([headline(self.report()), *lines, closing]))

    def report(self) -> Report:
        layout = self._describe()
        with self._lock:
            findings = tuple(
                self._under(layout, finding) if key in self._foreseen else finding
                for key, finding in self._findings.items()
            )
        return Report(
            model=self.model_name,
            engine=layout.engine,
            devices=layout.devices,
            findings=findings,
            notes=tuple(self._notes),
            ddp_kwargs=None if self.ddp_kwargs is None else dict(self.ddp_kwargs),
            ddp_evidence=self.ddp_evidence,
        )

    def _under(self, layout: Layout, finding: Finding) -> Finding:
        """A foreseen finding, with what is done about it under the engine in use."""
        engine = self._engine_of.get(finding.name)
        if layout == Layout() and engine == DATA_PARALLEL:
            return replace(finding, action=f"not needed on one device. Under {engine}: {finding.action}")
        if layout.engine == Layout().engine or engine in (None, layout.engine):
            return finding
        reason = "each rank runs the model itself" if engine == DATA_PARALLEL else "there is one process"
        return replace(finding, action=f"not needed under {layout.engine}, where {reason}.")

    @staticmethod
    def _key(finding: Finding) -> _Key:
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
