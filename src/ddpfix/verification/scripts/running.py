"""One run of the script: start its processes, collect their events, notice a failure, and end them all."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...reporting import Finding
from ..job import Failure
from ..processes import LOOPBACK, SETUP_TIMEOUT, STEP_TIMEOUT, kill_with_descendants
from . import events
from .events import BatchRead, Crashed, FileWritten, Heartbeat, ScriptTask, Sender, StepTaken

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 5
_SHOWN_OUTPUT = 4000  # characters


@dataclass
class ProcessLog:
    """What one process has sent."""

    sender: Sender
    steps: list[StepTaken] = field(default_factory=list)
    batches: list[BatchRead] = field(default_factory=list)
    writes: list[FileWritten] = field(default_factory=list)
    position: str = ""


@dataclass
class ScriptRun:
    """How one run went."""

    processes: dict[int, ProcessLog] = field(default_factory=dict)  # by pid
    findings: list[Finding] = field(default_factory=list)  # ddpfix's warnings, and what explains a crash
    failure: Failure | None = None
    output: str = ""  # the end of what the script printed
    longest_idle: float = 0.0  # seconds in which no process computed

    def add_findings(self, findings: Sequence[Finding]) -> None:
        """Each once, however many ranks send it."""
        for new in findings:
            if all(
                (each.name, each.module, each.line) != (new.name, new.module, new.line)
                for each in self.findings
            ):
                self.findings.append(new)

    @property
    def ranks(self) -> list[ProcessLog]:
        """The processes that have stepped an optimizer."""
        return sorted(
            (each for each in self.processes.values() if each.steps), key=lambda each: each.sender.rank
        )

    @property
    def steps(self) -> int:
        return min((len(each.steps) for each in self.ranks), default=0)

    @property
    def writes(self) -> list[FileWritten]:
        return [write for each in self.processes.values() for write in each.writes]


def run_script(
    command: Sequence[str],
    environment: Mapping[str, str],
    task: ScriptTask,
    *,
    ranks: int | None,
    idle_limit: float,
    folder: Path,
    on_step: Callable[[int], None],
) -> ScriptRun:
    """`ranks`: how many processes to start as torchrun does, or None for one plain process."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "task").write_bytes(pickle.dumps(task))
    environment = {**environment, events.FOLDER_VARIABLE: str(folder)}
    variables = [{}] if ranks is None else list(_as_under_torchrun(ranks))
    run, processes = ScriptRun(), []
    try:
        with (folder / "output").open("ab") as output:
            for own in variables:
                process = subprocess.Popen(
                    [sys.executable, "-u", *command],
                    env={**own, **environment},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                processes.append(process)
        run.failure = _RunWatcher(run, processes, task.steps, on_step).until_end(folder, idle_limit)
    except KeyboardInterrupt:
        _interrupt(processes)
        raise
    finally:
        for process in processes:
            kill_with_descendants(process)
            process.wait()
    run.output = (folder / "output").read_text(errors="replace")[-_SHOWN_OUTPUT:]
    (folder / "output").unlink()
    folder.rename(folder.with_suffix(".ended"))  # a process in a session of its own then ends itself
    return run


def _as_under_torchrun(ranks: int) -> Iterator[dict[str, str]]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    for rank in range(ranks):
        yield {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
            **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
            **dict.fromkeys(("GROUP_WORLD_SIZE", "OMP_NUM_THREADS"), "1"),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RUN_ID": "ddpfix-verify",
        }


def _interrupt(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    """Passes Ctrl-C on, and gives the script a moment to clean up."""
    deadline = time.monotonic() + _INTERRUPT_SECONDS
    for process in processes if sys.platform != "win32" else ():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


class _RunWatcher:
    """Fills in a `ScriptRun` while its processes live."""

    def __init__(
        self,
        run: ScriptRun,
        processes: Sequence["subprocess.Popen[bytes]"],
        steps: int,
        on_step: Callable[[int], None],
    ) -> None:
        self._run, self._processes, self._steps, self._on_step = run, processes, steps, on_step
        self._crash: tuple[Sender, Crashed] | None = None
        self._last_step = time.monotonic()
        self._last_work: float | None = None  # unknown until torch is imported

    def until_end(self, folder: Path, idle_limit: float) -> Failure | None:
        run = self._run
        while True:
            statuses = [process.poll() for process in self._processes]  # first, so that no event is missed
            for sender, event in events.receive(folder):
                self._add(sender, event)
            if self._crash or any(statuses):
                return self._error(statuses)
            is_done = run.steps >= self._steps and len(run.ranks) >= run.ranks[0].sender.ranks
            if is_done or None not in statuses:
                return None
            now = time.monotonic()
            idle = now - (self._last_work or now)
            run.longest_idle = max(run.longest_idle, idle)
            # A rank that waits for NCCL keeps a core busy, so there is a limit for busy processes too.
            if idle > idle_limit or now - self._last_step > max(idle_limit, self._busy_limit()):
                return self._hang(statuses, idle if idle > idle_limit else now - self._last_step)
            time.sleep(_POLL_SECONDS)

    def _busy_limit(self) -> float:
        return 2.5 * STEP_TIMEOUT if self._run.steps else SETUP_TIMEOUT

    def _add(self, sender: Sender, event: events.Event) -> None:
        run, steps = self._run, self._run.steps
        log = run.processes.setdefault(sender.pid, ProcessLog(sender))
        if not log.steps:  # a process learns its rank as it starts, and may leave its group at the end
            log.sender = sender
        if not isinstance(event, Heartbeat) or event.is_busy or self._last_work is None:
            self._last_work = time.monotonic()
        match event:
            case Heartbeat():
                log.position = event.position
            case StepTaken():
                log.steps.append(event)
                self._last_step = time.monotonic()
                if run.steps > steps:
                    self._on_step(run.steps)
            case BatchRead():
                log.batches.append(event)
            case FileWritten():
                log.writes.append(event)
            case Finding():
                run.add_findings([event])
            case Crashed() if self._crash is None:
                self._crash = sender, event
                run.add_findings(event.findings)

    def _error(self, statuses: list[int | None]) -> Failure:
        if self._crash is None:
            rank, status = next((rank, status) for rank, status in enumerate(statuses) if status)
            who = f"rank {rank}" if len(statuses) > 1 else "the script"
            return Failure("error", self._run.steps + 1, f"{who} ended with status {status}")
        sender, crash = self._crash
        where = f"on rank {sender.rank}, " if sender.ranks > 1 else ""
        return Failure("error", self._run.steps + 1, where + crash.summary, crash.traceback)

    def _hang(self, statuses: list[int | None], seconds: float) -> Failure:
        ended = {
            each.pid for each, status in zip(self._processes, statuses, strict=True) if status is not None
        }
        logs = [each for each in self._run.processes.values() if each.position or each.sender.pid in ended]
        lines = []
        for log in sorted(
            [each for each in logs if each.sender.ranks > 1] or logs, key=lambda each: each.sender.rank
        ):
            state = f"waits at {log.position}"
            if log.sender.pid in ended or len(log.steps) >= self._steps:
                state = f"has finished, after {len(log.steps)} steps"
            lines.append(f"rank {log.sender.rank} {state}")
        return Failure(
            "hang", self._run.steps + 1, f"no progress for {seconds:.0f} seconds", "\n".join(lines)
        )
