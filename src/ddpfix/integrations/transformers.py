"""Warns of a loss that transformers' Trainer multiplies by the number of devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..reporting import Location, Reporter, Rule
from ..reporting.locations import stack
from ..utils.trees import tensors_in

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


class LossScaleWatch:
    """Watches one training call for a loss that Trainer scales wrongly. Its arithmetic stays its own."""

    def __init__(self, reporter: Reporter, skip: frozenset[str]) -> None:
        self._reporter = reporter
        self._is_done = TRAINER_SCALES_LOSS.name in skip
        self._scaling: tuple[int, Location] | None = None

    def look_for_trainer(self) -> None:
        """In the caller's thread: a replica's does not show who called."""
        if not self._is_done and torch.is_grad_enabled():
            self._scaling = _trainers_scaling()

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_done or not isinstance(kwargs.get(_COUNT), torch.Tensor) or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._is_done = True
        scaling = _trainers_scaling() or self._scaling
        if scaling is None:
            return forward(*args, **kwargs)
        with _Follow(kwargs[_COUNT]) as count:
            result = forward(*args, **kwargs)
        if not count.is_used:
            factor, line = scaling
            action = f"left as it is, so the gradients are {factor} times those of one device."
            self._reporter.add(TRAINER_SCALES_LOSS.finding("", line, action=action))
        return result


def _trainers_scaling() -> tuple[int, Location] | None:
    """What the Trainer that is calling will multiply the model's own loss by, and where it called."""
    for frame in stack():
        code = frame.f_code
        if code.co_name == "compute_loss" and frame.f_globals.get("__name__") == "transformers.trainer":
            trainer = frame.f_locals["self"]
            if frame.f_locals.get("labels") is not None:  # it took them out, to compute the loss itself
                return None
            if "num_processes" not in code.co_names or not trainer.args.average_tokens_across_devices:
                return None
            # Older releases scale for ranks only.
            replicas = trainer.args.n_gpu if "n_gpu" in code.co_names else 1
            factor = max(replicas, trainer.accelerator.num_processes)
            return (factor, Location(code.co_filename, frame.f_lineno)) if factor > 1 else None
    return None


class _Follow(TorchFunctionMode):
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
