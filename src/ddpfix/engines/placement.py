"""Chooses the GPUs of one process, and moves the model to the first."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn

from ..grad_sync.rules import IDLE_GPUS
from ..integrations import INTEGRATIONS
from ..options import Options
from ..reporting import Reporter
from ..stack import CallStack
from ..torch_private.frames import is_in_checkpoint
from ..torch_private.modules import is_transformed
from ..unsupported import find_unsupported
from ..utils.devices import device_of, move_model
from ..utils.trees import tensors_in
from .base import Call
from .gpu_usage import Idle

_IS_ASKED_TO_SPLIT = ContextVar("ddpfix_is_asked_to_split", default=False)


@contextlib.contextmanager
def splitting_for_framework() -> Iterator[None]:
    """The calls in this block stand for those of a framework's DataParallel, so they may use every GPU."""
    token = _IS_ASKED_TO_SPLIT.set(True)
    try:
        yield
    finally:
        _IS_ASKED_TO_SPLIT.reset(token)


def is_one_rank() -> bool:
    """Whether this process is a rank. A rank has one GPU, even when it is the only rank."""
    return "LOCAL_RANK" in os.environ or (dist.is_available() and dist.is_initialized())


class LocalPlacement:
    """For a process that is not one of several ranks. The model's own GPU is always the first."""

    def __init__(self, options: Options, reporter: Reporter) -> None:
        self._options, self._reporter = options, reporter

    def may_split(self) -> bool:
        strategy = self._options.strategy
        is_allowed = strategy == "dp" or (strategy == "auto" and not is_one_rank())
        return is_allowed and torch.cuda.device_count() > 1

    def place_at_prepare(self, model: nn.Module) -> list[torch.device]:
        """The GPUs that calls are expected to use.

        A model on the CPU stays there unless the user asked for GPUs: moving it now would break CPU scripts,
        and processes that fork later.
        """
        options, home = self._options, device_of(model)
        if options.device_ids:
            move_model(model, torch.device("cuda", options.device_ids[0]))
        elif options.strategy in ("dp", "ddp") and home and home.type == "cpu" and torch.cuda.is_available():
            move_model(model, torch.device("cuda", torch.cuda.current_device()))
        return [] if self._is_left_to_a_framework(model, CallStack()) else self._gpus(device_of(model))

    def place_for(self, call: Call) -> list[torch.device]:
        """The GPUs that this call may use. A model on the CPU moves to the GPU of its inputs."""
        model, home = call.model, device_of(call.model)
        if self._options.strategy == "none" or home is None:
            return []
        if home.type == "cpu":
            # Not `is_available`, which starts the driver. A process that has done so cannot fork and use it.
            inputs = tensors_in((call.args, call.kwargs)) if torch.cuda.is_initialized() else ()
            home = next((each.device for each in inputs if each.is_cuda), None)
            if home is None:
                self._warn_of_idle_gpus(call)
            elif find_unsupported(model, call.caller) is None:
                move_model(model, home)
        return self._gpus(home)

    def reason_for_one_gpu(self, call: Call) -> Idle | None:
        """Why a call must stay on one GPU, whatever its arguments are."""
        if self._is_left_to_a_framework(call.model, call.caller):
            return Idle(
                "a framework or a wrapper chose one device", 'launch with torchrun, or pass strategy="dp"'
            )
        if is_transformed():
            return Idle("it runs under a torch.func transform")
        if is_in_checkpoint(call.caller):  # which replays the dropout of its inputs' GPU only
            return Idle("a checkpoint encloses the whole model", "put the checkpoints inside forward")
        return Idle("generate() is never split") if call.method == "generate" else None

    def _is_left_to_a_framework(self, model: nn.Module, caller: CallStack) -> bool:
        is_told = self._options.strategy == "dp" or self._options.device_ids or _IS_ASKED_TO_SPLIT.get()
        return not is_told and _was_placed_by_a_framework(model, caller)

    def _gpus(self, home: torch.device | None) -> list[torch.device]:
        if home is None or home.type != "cuda":
            return []
        indices = (self._options.device_ids or range(torch.cuda.device_count())) if self.may_split() else ()
        return [home, *(torch.device("cuda", index) for index in indices if index != home.index)]

    @cached_property
    def _has_several_gpus(self) -> bool:
        """Kept, since until CUDA has started, torch asks NVML each time."""
        return torch.cuda.device_count() > 1

    def _warn_of_idle_gpus(self, call: Call) -> None:
        is_ours_to_say = (
            self._has_several_gpus
            and self.may_split()
            and not _was_placed_by_a_framework(call.model, call.caller)
        )
        if is_ours_to_say and IDLE_GPUS.name not in self._options.skip:
            problem = "The model and its inputs are on the CPU, and the GPUs stay idle."
            self._reporter.add(IDLE_GPUS.finding(problem=problem, action="it runs on the CPU."))


def _was_placed_by_a_framework(model: nn.Module, caller: CallStack) -> bool:
    # An nn.DataParallel that was given one GPU calls the model itself.
    is_wrapped = bool(caller.in_modules("torch.nn.parallel."))
    return is_wrapped or any(each.has_placed(model, caller) for each in INTEGRATIONS)
