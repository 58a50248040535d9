"""Hugging Face transformers: its Trainer and its pipelines."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..reporting import Location, Reporter, Rule
from ..stack import CallStack
from ..utils.trees import tensors_in
from .base import ForwardObserver, Integration

TRAINER_SCALES_LOSS = Rule(
    name="trainer-scales-loss",
    what="Forward accepts `num_items_in_batch` through `**kwargs`, and does not use it.",
    why="transformers' Trainer takes such a loss for one device's share of the total, and multiplies it by "
    "the number of devices. The gradients and the logged loss grow with that number.",
    example="def forward(self, input_ids, labels, **kwargs): ...  # returns a plain mean",
    remedy="Set model.accepts_loss_kwargs = False before you make the Trainer.",
    patched=False,
)
_COUNT = "num_items_in_batch"
_READ_THE_VALUE = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__index__", "__int__"})


class Transformers(Integration):
    """Trainer and the pipelines choose the devices. Trainer may also scale the model's loss wrongly."""

    rules = (TRAINER_SCALES_LOSS,)
    packages = ("transformers", "peft")
    placing_modules = ("transformers.pipelines.", "transformers.trainer")
    shared_modules = ("transformers.tokenization", "transformers.trainer")

    def observer(self, reporter: Reporter, skip: Collection[str]) -> ForwardObserver | None:
        return None if TRAINER_SCALES_LOSS.name in skip else _LossScaleObserver(reporter)


class _Scaling(NamedTuple):
    """What a Trainer will multiply the model's own loss by, and the line where it calls the model."""

    factor: int
    location: Location


class _LossScaleObserver:
    """Checks on one training call that forward uses Trainer's count of labels. It changes no result."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._is_done = False
        self._scaling_at_replicate: _Scaling | None = None

    def on_replicate(self, caller: CallStack) -> None:
        if not self._is_done and torch.is_grad_enabled():
            self._scaling_at_replicate = _trainers_scaling(caller)

    @contextmanager
    def around_forward(self, kwargs: dict[str, Any], caller: CallStack) -> Iterator[None]:
        scaling = None
        if not self._is_done and isinstance(kwargs.get(_COUNT), torch.Tensor) and torch.is_grad_enabled():
            self._is_done = True
            scaling = _trainers_scaling(caller) or self._scaling_at_replicate
        if scaling is None:
            yield
            return
        with _UseTracker(kwargs[_COUNT]) as count:
            yield
        if not count.is_used:
            action = f"left as it is, so the gradients are {scaling.factor} times those of one device."
            self._reporter.add(TRAINER_SCALES_LOSS.finding("", scaling.location, action=action))


def _trainers_scaling(caller: CallStack) -> _Scaling | None:
    for frame in caller:
        if frame.code.co_name == "compute_loss" and frame.module == "transformers.trainer":
            trainer, names = frame.variable("self"), frame.code.co_names
            if frame.variable("labels") is not None:  # Trainer took them out, to compute the loss itself
                return None
            if "num_processes" not in names or not trainer.args.average_tokens_across_devices:
                return None
            # Older releases scale for ranks only.
            replicas = trainer.args.n_gpu if "n_gpu" in names else 1
            factor = max(replicas, trainer.accelerator.num_processes)
            return _Scaling(factor, frame.location) if factor > 1 else None
    return None


class _UseTracker(TorchFunctionMode):
    """Sees whether a tensor, or one made from it, gets into the graph or is read as a number."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self.is_used = False
        self._followed = {id(tensor): tensor}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_used and any(id(each) in self._followed for each in tensors_in((args, kwargs))):
            made = list(tensors_in(result))
            is_read = getattr(func, "__name__", "") in _READ_THE_VALUE
            self.is_used = is_read or any(each.requires_grad for each in made)
            self._followed.update((id(each), each) for each in made)
        return result
