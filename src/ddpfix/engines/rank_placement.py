"""Puts a model and its inputs on this rank's GPU."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..comm import launcher
from ..grad_sync.rules import BATCH_ON_OTHER_GPU, IDLE_GPUS, MODEL_ON_OTHER_GPU
from ..options import Options
from ..reporting import Location, Reporter, calling_line
from ..reporting.locations import enclosing_block, quoted
from ..utils.devices import device_of, move_inputs, move_model
from ..utils.trees import map_tensors, tensors_in
from .base import Call


def move_output(output: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), output)


class RankPlacement:
    """Chooses this rank's GPU and moves things there. It remembers none, since the script may move them.

    The GPU is the one from `device_ids`, else the one that the script made current, else `LOCAL_RANK`.
    """

    def __init__(self, options: Options, reporter: Reporter) -> None:
        self._options = options
        self._reporter = reporter
        self._device_blocks: dict[Location | None, Location | None] = {}  # around each line with a finding

    def at_prepare(self, model: nn.Module, undo: ExitStack) -> None:
        """A model on the CPU waits for its inputs, unless the user asked for GPUs."""
        device = device_of(model)
        gpu = self._own_gpu(device)
        if gpu is None:
            return
        self._make_current(gpu, undo.callback)
        is_asked = self._options.strategy == "ddp" or self._options.device_ids is not None
        if device is not None and device != gpu and (device.type == "cuda" or is_asked):
            undo.callback(move_model, model, device)
            self.move(model, gpu)

    def before_joining(self, model: nn.Module) -> None:
        """Under `Join` a rank may have no batch at all, so the model cannot wait for inputs to follow."""
        device = device_of(model)
        gpu = self._own_gpu(device)
        if (
            device is not None
            and gpu is not None
            and device != gpu
            and IDLE_GPUS.name not in self._options.skip
        ):
            is_on_gloo = launcher.has_group() and launcher.can_send_from(device, None)
            if device.type == "cuda" or not is_on_gloo:
                self._make_current(gpu)
                self.move(model, gpu)

    def would_move(self, model: nn.Module, inputs: object) -> bool:
        """Whether the model or an input is on a GPU, and not all of them are on this rank's."""
        device = device_of(model)
        if device is None or not torch.cuda.is_available():
            return False
        devices = {device, *(tensor.device for tensor in tensors_in(inputs))}
        return any(each.type == "cuda" for each in devices) and devices != {self._own_gpu(device)}

    def follow_inputs(self, model: nn.Module, inputs: object) -> torch.device | None:
        """If the model or an input is on any GPU, put the model on this rank's, and return that."""
        device = device_of(model)
        if device is None or not torch.cuda.is_available():
            return None
        needs_gpu = device.type == "cuda" or any(tensor.is_cuda for tensor in tensors_in(inputs))
        gpu = self._own_gpu(device) if needs_gpu else None
        if gpu is not None and device != gpu:
            self._make_current(gpu)
            self.move(model, gpu)
        return gpu

    def move_call(self, call: Call) -> torch.device | None:
        """Put the call's model and inputs on this rank's GPU. Returns the device for its output, if any."""
        inputs = call.args, call.kwargs
        gpu = self.follow_inputs(call.model, inputs)
        if gpu is None:
            return None
        devices = [tensor.device for tensor in tensors_in(inputs)]
        origin = self.other_ranks_gpu(devices, gpu)
        if origin is not None or (devices and gpu not in devices):
            call.args, call.kwargs = move_inputs(inputs, gpu)
        output_device = self._options.ddp_kwargs.get("output_device")
        return origin if output_device is None else torch.device(output_device)

    def other_ranks_gpu(self, devices: list[torch.device], gpu: torch.device) -> torch.device | None:
        """The first of a batch's devices that is a GPU other than this rank's. Finding one is reported."""
        origin = next((each for each in devices if each.type == "cuda" and each != gpu), None)
        if origin is not None:
            action = (
                f"the batch is copied from {origin} to {gpu}, and the result back to where the labels are."
            )
            self._reporter.add(
                BATCH_ON_OTHER_GPU.finding("", calling_line(), action=action, fix=self._block_remedy())
            )
        return origin

    def move(self, model: nn.Module, gpu: torch.device) -> None:
        device = device_of(model)
        move_model(model, gpu)
        if device is not None and device.type == "cuda" and device != gpu:
            torch.cuda.empty_cache()  # or the allocator would keep the old blocks, on another rank's GPU
            self._reporter.add(
                MODEL_ON_OTHER_GPU.finding(action=f"moved from {device} to {gpu}.", fix=self._block_remedy())
            )

    def _block_remedy(self) -> str | None:
        """Inside `with torch.cuda.device(0)`, "cuda" means the same GPU on every rank."""
        if (line := calling_line()) not in self._device_blocks:
            self._device_blocks[line] = enclosing_block("cuda.device(")
        if (block := self._device_blocks[line]) is None:
            return None
        return (
            f'Remove the torch.cuda.device block at {quoted(block)}: in it, "cuda" is that GPU on every rank.'
        )

    def warn_of_idle_gpus(self, device: torch.device) -> None:
        if device.type == "cpu" and torch.cuda.is_available() and IDLE_GPUS.name not in self._options.skip:
            problem = "The ranks train on the CPU, and the GPUs stay idle."
            self._reporter.add(IDLE_GPUS.finding(problem=problem, action="the model was left on the CPU."))

    def _own_gpu(self, device: torch.device | None) -> torch.device | None:
        index = self._choose_index(device) if torch.cuda.is_available() else None
        return None if index is None else torch.device("cuda", index)

    def _choose_index(self, device: torch.device | None) -> int | None:
        local_rank = launcher.number("LOCAL_RANK")
        rank = dist.get_rank() if launcher.has_group() else launcher.number("RANK")
        position = rank if local_rank is None else local_rank
        if self._options.device_ids:
            return self._options.device_ids[(position or 0) % len(self._options.device_ids)]
        if _current_index():  # the default is 0, so the script has called set_device
            return _current_index()
        if local_rank is None and device is not None and device.type == "cuda" and device.index:
            return device.index
        return None if position is None else position % torch.cuda.device_count()

    @staticmethod
    def _make_current(gpu: torch.device, on_undo: Callable[..., Any] | None = None) -> None:
        before = _current_index()
        if before != gpu.index:
            torch.cuda.set_device(gpu)
            if on_undo is not None:
                on_undo(torch.cuda.set_device, before)


def _current_index() -> int:
    # Asking would start CUDA, which a process that is about to fork must not do.
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
