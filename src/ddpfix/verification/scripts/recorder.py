"""Runs in each process of the script, once it has imported torch. Nothing here is undone."""

import contextlib
import gc
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...comm.collectives import is_plain
from ...diagnosis import diagnose
from ...reporting import Finding, Reporter
from ...reporting.locations import position_of_thread, stack
from ...reporting.tracebacks import error_summary, users_traceback
from ...rules import explaining
from ...torch_private.modules import COMPILED_CHILD, IS_REPLICA
from ..fingerprints import Fingerprint, Snapshot, fingerprint
from ..reference import perturb, resync
from ..repeatable import HeldNoise, replace, seed_everything, turn_off_dropout
from . import files
from .events import FOLDER_VARIABLE, Crashed, Heartbeat, ScriptTask, StepTaken, send
from .layers import ForwardRecorder
from .loaders import LoaderRecorder

_HEARTBEAT_SECONDS = 1.0
_LOSS_SCALE = 256.0
_BUSY_SHARE = 0.05  # of one core. A rank that waits in a collective on the host uses less.


def start() -> None:
    task: ScriptTask = pickle.loads(Path(os.environ[FOLDER_VARIABLE], "task").read_bytes())
    seed_everything(0)
    _StepRecorder(task)
    files.record_writes()
    replace(Reporter, "add", _add_finding)
    replace(sys, "excepthook", _on_crash)
    _start_heartbeat(task)
    if hasattr(os, "register_at_fork"):  # a loader's workers may be the only ones that are busy
        os.register_at_fork(after_in_child=lambda: _start_heartbeat(task))


class _StepRecorder:
    """Sends each optimizer step, and stops the script after the last."""

    def __init__(self, task: ScriptTask) -> None:
        self._task, self._steps = task, 0
        self._turned_off: set[str] = set()
        self._loaders = LoaderRecorder(task)
        self._forwards = ForwardRecorder(self._loaders)
        HeldNoise(self._turned_off, self._is_noise, self._loaders.sample_seeds)
        self._optimizers: list[torch.optim.Optimizer] = []
        self._running: torch.optim.Optimizer | None = None  # the outermost, where one wraps another
        self._depth = 0  # of its `step`, which may call its base class's
        self._stepped: set[str] = set()
        self._start: Snapshot = {}
        self._unclipped: dict[int, Fingerprint | None] = {}  # by the parameter's id
        turn_off_dropout(self._turned_off)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for name in ("clip_grad_norm_", "clip_grad_value_"):  # clipping would hide a wrong scale
            replace(nn.utils, name, self._clip)
            setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))
        replace(torch.amp.GradScaler, "scale", self._scale)
        if task.perturbed:
            replace(torch.optim.Optimizer, "add_param_group", _add_perturbed_group)

    def _is_noise(self) -> bool:
        """Whether random numbers are noise for the samples, and not data or starting weights."""
        if self._loaders.phase is not None:
            return self._loaders.phase == "collating"
        is_building = any(
            frame.f_code.co_name == "__init__" or frame.f_globals is vars(nn.init) for frame in stack()
        )
        return not is_building and (self._forwards.is_in_call or self._loaders.has_read)

    def _clip(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        new = {id(each): _fingerprint(each.grad) for each in parameters if id(each) not in self._unclipped}
        if all(math.isfinite(sum(each or ())) for each in new.values()):  # else the step will be skipped
            self._unclipped.update(new)
        return clip(parameters, *args, **kwargs)

    def _scale(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        """A rank's gradients overflow sooner than one GPU's, so the runs would skip different steps."""
        scaled = scale(scaler, outputs)
        if not scaler.is_enabled() or scaler.get_scale() <= _LOSS_SCALE or self._steps:
            return scaled
        self._turned_off.add("GradScaler's first scale")
        scaler.load_state_dict({**scaler.state_dict(), "scale": _LOSS_SCALE})
        return scale(scaler, outputs)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._running is None:
            self._running = optimizer
            new = {key: each for key, each in self._parameters(optimizer).items() if key not in self._stepped}
            self._start = {key: _fingerprint(each) for key, each in new.items()}
        self._depth += optimizer is self._running

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._depth -= optimizer is self._running
        if self._depth:
            return
        self._running, parameters = None, self._parameters(optimizer)
        gradients = {
            key: self._unclipped.pop(id(each), None) or _fingerprint(each.grad)
            for key, each in parameters.items()
        }
        if getattr(optimizer, "found_inf", 0):  # GradScaler has told a fused optimizer to skip the step
            return
        names = _names_in_models() if self._task.is_reference and self._start else {}
        step = StepTaken(
            start=self._start,
            gradients=gradients,
            weights={key: _fingerprint(each) for key, each in parameters.items()},
            rates=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
            names={key: names[id(each)] for key, each in parameters.items() if id(each) in names},
            forwards=self._forwards.take(names),
            turned_off=self._turned_off,
            is_under_trainer=any(
                each.f_globals.get("__name__") == "transformers.trainer" for each in stack()
            ),
        )
        if (folder := self._task.resync_folder) is not None:
            resync(parameters, folder / str(self._steps), is_reference=self._task.is_reference)
        self._stepped.update(parameters)
        self._steps += 1
        send(step)
        if self._steps == self._task.steps:
            threading.Event().wait()  # exiting would run the script's `finally` blocks, which may save

    def _parameters(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        number = self._optimizers.index(optimizer) + 1
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        return {f"parameter {index} of optimizer {number}": each for index, each in enumerate(parameters, 1)}


def _fingerprint(tensor: torch.Tensor | None) -> Fingerprint | None:
    """None for a tensor that is sharded between the ranks."""
    return fingerprint(tensor) if tensor is not None and (tensor.is_sparse or is_plain(tensor)) else None


def _add_perturbed_group(add: Callable[..., None], optimizer: torch.optim.Optimizer, group: Any) -> None:
    add(optimizer, group)
    perturb(optimizer.param_groups[-1]["params"])


def _models() -> list[nn.Module]:
    """The modules of this process that are in no other, without torch's wrappers and replicas."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    modules = [each for each in modules if hasattr(each, "training")]  # else it is being built
    modules = [each for each in modules if not (isinstance(each, wrappers) or hasattr(each, IS_REPLICA))]
    modules = [each for each in modules if COMPILED_CHILD not in dict(each.named_children())]
    children = {id(child) for module in modules for child in module.children()}
    return [each for each in modules if id(each) not in children]


def _names_in_models() -> dict[int, str]:
    """The path of each module and parameter in the largest model that has it, by its id."""
    named: Iterable[list[tuple[str, Any]]] = (
        [*model.named_modules(), *model.named_parameters()] for model in _models()
    )
    return {id(each): name for parts in sorted(named, key=len) for name, each in parts}


def _add_finding(add: Callable[..., None], reporter: Reporter, finding: Finding, **options: Any) -> None:
    if not finding.patched and not reporter.quiet:
        send(finding)
    add(reporter, finding, **options)


def _on_crash(
    show: Callable[..., None], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    show(kind, error, trace)
    rules, findings = explaining(f"{kind.__name__}: {error}"), []
    if rules:
        with contextlib.suppress(Exception):  # the error is what matters, and a model may be half built
            findings = [each for model in _models() for each in diagnose(model).findings]
        findings = [each for each in findings if each.name in {rule.name for rule in rules}]
    send(Crashed(error_summary(error), users_traceback(error), findings))


def _start_heartbeat(task: ScriptTask) -> None:
    threading.Thread(target=_beat, args=(task, threading.get_ident()), daemon=True).start()


def _beat(task: ScriptTask, main_thread: int) -> None:
    while True:
        before = time.process_time()
        time.sleep(_HEARTBEAT_SECONDS)
        line, collective = position_of_thread(main_thread)
        position = f"{line}, in {collective}" if collective else line
        is_busy = time.process_time() - before > _BUSY_SHARE * _HEARTBEAT_SECONDS
        try:
            if sys.platform != "win32":
                os.kill(task.supervisor, 0)
            send(Heartbeat(is_busy, "" if torch.utils.data.get_worker_info() else position))
        except OSError:  # the command has been killed, or the run is over
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
