"""Hugging Face transformers: its Trainer and its pipelines."""

import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from ..reporting import Location, Reporter, Rule
from ..stack import CallStack
from ..utils.trees import tensors_in
from .base import ForwardObserver, Integration

TRAINER_SCALES_LOSS = Rule(
    name="trainer-scales-loss",
    what="Trainer scales the loss for several devices, and ddpfix did not see it wrap the model.",
    why="transformers' Trainer assumes that each device's loss is already divided by the whole batch's "
    "number of labels, and multiplies it by the number of devices. For a plain mean, the gradients "
    "and the logged loss are then too large by that factor.",
    example="Trainer(nn.DataParallel(model), args)",
    remedy="Add trainer = ddpfix.prepare(trainer) after you make the Trainer.",
    patched=False,
)
RANK_LOSS = Rule(
    name="trainer-rank-loss",
    what="Under Trainer on several ranks, a part of the loss cannot be made the whole batch's.",
    why="The loss contains a sum, maximum or minimum that is not divided by a count. If that is taken "
    "over the samples, the average of the ranks' values is not the whole batch's value.",
    example="loss = (logits - labels).square().sum()",
    remedy="Reduce what ddpfix.gather returns, as in ddpfix.gather(errors).sum().",
    patched=False,
)
UNKNOWN_TRAINER = Rule(
    name="unknown-trainer",
    what="This version of transformers' Trainer is not built as ddpfix expects.",
    why="ddpfix overrides a few of a Trainer's methods, and only where it finds all that they rely on.",
    example="Trainer(model, args).train()  # with transformers 4.45",
    remedy="Install a version of transformers that docs/frameworks.md lists.",
    patched=False,
)
COUNT = "num_items_in_batch"

_TRAINER = "transformers.trainer"
# The first parameters of the methods that are overridden.
_PARAMETERS = {
    "get_batch_samples": ["self", "epoch_iterator"],
    "training_step": ["self", "model", "inputs", COUNT],
    "prediction_step": ["self", "model", "inputs", "prediction_loss_only"],
    "compute_loss": ["self", "model", "inputs", "return_outputs", COUNT],
}
_READ_THE_VALUE = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__index__", "__int__"})


class Transformers(Integration):
    """Trainer and the pipelines choose the devices. `adapters/` repairs how Trainer scales the loss."""

    rules = (TRAINER_SCALES_LOSS, RANK_LOSS, UNKNOWN_TRAINER)
    safeguards = (TRAINER_SCALES_LOSS.name, RANK_LOSS.name)
    packages = ("transformers", "peft")
    placing_modules = ("transformers.pipelines.", "transformers.trainer")
    shared_modules = ("transformers.tokenization", "transformers.trainer")

    def observer(self, reporter: Reporter, skip: Collection[str]) -> ForwardObserver | None:
        return None if TRAINER_SCALES_LOSS.name in skip else _LossScaleObserver(reporter)


class TrainerLike(Protocol):
    """Stands for transformers' Trainer in annotations, since transformers may not be installed."""

    model_wrapped: Any


def is_trainer(value: object) -> bool:
    trainer = getattr(sys.modules.get(_TRAINER), "Trainer", None)
    return trainer is not None and isinstance(value, trainer)


def calling_trainer(caller: CallStack) -> Any:
    """The innermost Trainer whose own code is running, or None."""
    return next(filter(is_trainer, (frame.variable("self") for frame in caller.in_modules(_TRAINER))), None)


def is_in_stock_compute_loss(caller: CallStack) -> bool:
    return any(frame.code.co_name == "compute_loss" for frame in caller.in_modules(_TRAINER))


def is_in_evaluation_loop(caller: CallStack) -> bool:
    """That loop gathers after each step, so all ranks are in it."""
    return any(frame.code.co_name == "evaluation_loop" for frame in caller.in_modules(_TRAINER))


def moved_internal(trainer: Any) -> str | None:
    """The first thing that ddpfix relies on in Trainer, and that this version lacks."""
    stock, settings = sys.modules[_TRAINER].Trainer, trainer.args
    for name, expected in _PARAMETERS.items():
        method = getattr(stock, name, None)
        if method is None or list(inspect.signature(method).parameters)[: len(expected)] != expected:
            return f"Trainer.{name}({', '.join(expected[1:])})"
    if vars(settings).get("_n_gpu") != settings.n_gpu:
        return "TrainingArguments._n_gpu"
    # The flag has to be what turns on the multiplication by the number of devices.
    flag = "average_tokens_across_devices"
    if flag not in vars(settings) or flag not in inspect.unwrap(stock.compute_loss).__code__.co_names:
        return f"{flag} in Trainer.compute_loss"
    return None


class _Scaling(NamedTuple):
    """What a Trainer that ddpfix has not adapted will multiply the loss by, and where it calls the model."""

    factor: int
    is_models_loss: bool  # False if Trainer took the labels out, to compute the loss itself
    location: Location


class _LossScaleObserver:
    """Warns once if a Trainer that ddpfix has not adapted scales the loss wrongly. It changes no result."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._is_done = False
        self._scaling_at_replicate: _Scaling | None = None

    def on_replicate(self, caller: CallStack) -> None:
        if not self._is_done and _TRAINER in sys.modules:
            self._scaling_at_replicate = _trainers_scaling(caller)

    @contextmanager
    def around_forward(self, kwargs: dict[str, Any], caller: CallStack) -> Iterator[None]:
        scaling = None
        if not self._is_done and _TRAINER in sys.modules:
            self._is_done = torch.is_grad_enabled()
            scaling = _trainers_scaling(caller) or self._scaling_at_replicate
        if scaling is None:
            yield
            return
        if not scaling.is_models_loss:
            yield
            action = f"left as it is, so the loss may be {scaling.factor} times that of one device."
            self._reporter.advise(TRAINER_SCALES_LOSS.finding("", scaling.location, action=action))
            return
        with _UseTracker(kwargs.get(COUNT)) as count:
            yield
        if not count.is_used:
            action = f"left as it is, so the loss is {scaling.factor} times that of one device."
            finding = TRAINER_SCALES_LOSS.finding("", scaling.location, action=action)
            self._reporter.add(finding, is_advice=not torch.is_grad_enabled())


def _trainers_scaling(caller: CallStack) -> _Scaling | None:
    for frame in caller.in_modules(_TRAINER):
        if frame.code.co_name == "compute_loss":
            trainer, names = frame.variable("self"), frame.code.co_names
            if "num_processes" not in names or not getattr(
                trainer.args, "average_tokens_across_devices", True
            ):
                return None
            if frame.variable(COUNT) is None or moved_internal(trainer):
                return None
            factor = max(trainer.args.n_gpu, trainer.accelerator.num_processes)
            is_models_loss = frame.variable("labels") is None
            return _Scaling(factor, is_models_loss, frame.location) if factor > 1 else None
    return None


class _UseTracker(TorchFunctionMode):
    """Sees whether a tensor, or one made from it, gets into the graph or is read as a number."""

    def __init__(self, tensor: torch.Tensor | None) -> None:
        super().__init__()
        self.is_used = False
        self._followed = {} if tensor is None else {id(tensor): tensor}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_used and any(id(each) in self._followed for each in tensors_in((args, kwargs))):
            made = list(tensors_in(result))
            is_read = getattr(func, "__name__", "") in _READ_THE_VALUE
            self.is_used = is_read or any(each.requires_grad for each in made)
            self._followed.update((id(each), each) for each in made)
        return result
