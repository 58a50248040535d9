"""Chooses the GPUs of one process, and brings the model and its inputs to the first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..grad_sync.rules import IDLE_GPUS
from ..integrations import frameworks
from ..options import Options
from ..reporting import Reporter
from ..reporting.locations import stack
from ..torch_private.modules import is_transformed
from ..unsupported import find_unsupported
from ..utils.devices import device_of, move_model
from ..utils.trees import map_tensors, tensors_in


class Placement:
    def __init__(self, options: Options, reporter: Reporter) -> None:
        self._options, self._reporter = options, reporter
        self._promised, self._has_had_gpus = reporter.devices, False

    def may_split(self) -> bool:
        strategy = self._options.strategy
        is_allowed = strategy == "dp" or (strategy == "auto" and not frameworks.is_one_rank())
        return is_allowed and torch.cuda.device_count() > 1

    def settle(self, model: nn.Module) -> None:
        """At `prepare`. Unless told, a model on the CPU waits: an early move breaks CPU scripts and forks."""
        options, home = self._options, device_of(model)
        if options.device_ids:
            move_model(model, torch.device("cuda", options.device_ids[0]))
        elif options.strategy in ("dp", "ddp") and home and home.type == "cpu" and torch.cuda.is_available():
            move_model(model, torch.device("cuda", torch.cuda.current_device()))
        if not self._is_left_to_a_framework(model):
            self._describe(self._gpus(device_of(model)))

    def gpus_for(self, model: nn.Module, arguments: Any) -> list[torch.device]:
        """A model on the CPU follows its inputs."""
        options, home = self._options, device_of(model)
        if options.strategy == "none" or home is None:
            return []
        if home.type == "cpu" and torch.cuda.is_available():
            home = next((each.device for each in tensors_in(arguments) if each.is_cuda), None)
            if home is None:
                self._mention_idle_gpus(model)
            elif find_unsupported(model) is None:
                move_model(model, home)
        gpus = self._gpus(home)
        if len(gpus) > 1 and (is_transformed() or _is_checkpointed() or self._is_left_to_a_framework(model)):
            gpus = gpus[:1]
        if not self._has_had_gpus and self._reporter.devices == self._promised:
            self._describe(gpus)
        self._has_had_gpus |= len(gpus) > 1
        return gpus

    def _is_left_to_a_framework(self, model: nn.Module) -> bool:
        is_told = self._options.strategy == "dp" or self._options.device_ids
        return not is_told and frameworks.chose_one_device(model)

    def _gpus(self, home: torch.device | None) -> list[torch.device]:
        if home is None or home.type != "cuda":
            return []
        indices = (self._options.device_ids or range(torch.cuda.device_count())) if self.may_split() else ()
        return [home, *(torch.device("cuda", index) for index in indices if index != home.index)]

    def _describe(self, gpus: list[torch.device]) -> None:
        self._promised = self._reporter.devices = f"{len(gpus)} GPUs" if len(gpus) > 1 else "one device"
        self._reporter.engine = "DataParallel" if len(gpus) > 1 else "none"

    def _mention_idle_gpus(self, model: nn.Module) -> None:
        is_ours_to_say = self.may_split() and not frameworks.chose_one_device(model)
        if is_ours_to_say and IDLE_GPUS.name not in self._options.skip:
            problem = "The model and its inputs are on the CPU, and the GPUs stay idle."
            self._reporter.add(IDLE_GPUS.finding(problem=problem, action="it runs on the CPU."))


def _is_checkpointed() -> bool:
    """A checkpoint around the whole model replays the dropout of its inputs' GPU only."""
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in stack())


def with_inputs_on(device: torch.device, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Beside tensors on a GPU, those on the CPU are there on purpose: sequence lengths."""
    is_any_on_gpu = any(each.is_cuda for each in tensors_in((args, kwargs)))
    args, kwargs = map_tensors(
        lambda each: each.to(device) if each.is_cuda or not is_any_on_gpu else each, (args, kwargs)
    )
    return run(*args, **kwargs)
