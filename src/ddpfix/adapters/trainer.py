"""Has a transformers Trainer compute the loss that it would compute on one GPU, at the same total batch size.

Only methods of the one Trainer object are overridden. `moved_internal` lists what they rely on.
"""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..engines.placement import splitting_for_framework
from ..epochs.record import current_batch
from ..integrations.transformers import COUNT, RANK_LOSS, is_in_evaluation_loop
from ..reporting import Reporter
from ..stack import CallStack
from ..torch_private.modules import COMPILED_CALL, is_compiled_wrapper
from ..wrapping import inside_wrappers
from .last_batch import RankBatch, padded_size, without_repeats
from .loss_trace import LossTrace
from .overrides import MethodOverride, overridden
from .rank_loss import RankLoss

Method = Callable[..., Any]

_ADAPTERS: "weakref.WeakKeyDictionary[Any, TrainerAdapter]" = weakref.WeakKeyDictionary()


def has_plain_ranks(trainer: Any) -> bool:
    """Whether there are several ranks, each with the whole model and a loss that can be traced."""
    accelerator = trainer.accelerator
    is_ddp = accelerator.distributed_type.name.startswith("MULTI_") and accelerator.num_processes > 1
    is_traceable = hasattr(torch.compiler, "set_stance") or not _is_compiled(trainer)
    return is_ddp and is_traceable and getattr(accelerator, "parallelism_config", None) is None


class TrainerAdapter:
    """The overrides on one Trainer. They pass each call on unchanged once it has another model."""

    def __init__(self, trainer: Any, overrides: dict[str, Method]) -> None:
        if (previous := _ADAPTERS.get(trainer)) is not None:
            previous.remove()
        self._trainer, self._model = weakref.ref(trainer), weakref.ref(inside_wrappers(trainer.model)[0])
        self._overrides = [
            MethodOverride(trainer, name, self._if_active(around)) for name, around in overrides.items()
        ]
        _ADAPTERS[trainer] = self

    def is_active(self, trainer: Any) -> bool:
        return bool(self._overrides) and inside_wrappers(trainer.model)[0] is self._model()

    def is_in_place(self) -> bool:
        return all(each.is_in_place() for each in self._overrides)

    def _if_active(self, around: Method) -> Method:
        def call(trainer: Any, original: Method, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_active(trainer):
                return around(trainer, original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def remove(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()
        if (trainer := self._trainer()) is not None and _ADAPTERS.get(trainer) is self:
            del _ADAPTERS[trainer]


class OneProcessTrainer(TrainerAdapter):
    """ddpfix splits each call in the place of Trainer's DataParallel, and each step is told of one GPU.

    Outside the steps Trainer's arguments are untouched, so its loaders and its saved state are as they were.
    """

    def __init__(self, trainer: Any, reporter: Reporter) -> None:
        steps = ("get_batch_samples", "training_step", "prediction_step")
        super().__init__(trainer, dict.fromkeys(steps, _as_on_one_gpu))
        reporter.note("Trainer's steps run as on one GPU, and ddpfix splits their calls of the model.")

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = self._trainer()
        with splitting_for_framework():
            if trainer is None or not trainer.accelerator.native_amp:
                return module(*args, **kwargs)
            # On one GPU Accelerate would have put the same around forward.
            with trainer.accelerator.autocast():
                return sys.modules["accelerate.utils"].convert_to_fp32(module(*args, **kwargs))


def _as_on_one_gpu(trainer: Any, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    settings = trainer.args
    with overridden(
        settings,
        _n_gpu=1,
        per_device_train_batch_size=settings.train_batch_size,
        per_device_eval_batch_size=settings.eval_batch_size,
    ):
        return original(*args, **kwargs)


class RankTrainer(TrainerAdapter):
    """Each rank's loss becomes that of the whole batch, without the samples that pad the last batch."""

    def __init__(self, trainer: Any, reporter: Reporter, skip: Collection[str]) -> None:
        self._advise = (lambda finding: None) if RANK_LOSS.name in skip else reporter.advise
        self._has_own_steps = not all(
            _is_from(inspect.unwrap(getattr(trainer, name)), "transformers.")
            for name in ("training_step", "prediction_step", "compute_loss")
        )
        may_change = (
            self._has_own_steps
            or trainer.compute_loss_func is not None
            or not all(
                _is_from(type(each), "torch.", "transformers.", "peft.") for each in trainer.model.modules()
            )
        )
        self._loss = RankLoss(self._advise, _is_compiled(trainer), may_change)
        self._last: tuple[Any, RankBatch] | None = None  # a batch with repeats, from its fetch to its step
        self._batch: RankBatch | None = None  # of the running step, unless `compute_loss` is running
        self._losses = 0  # how many the steps have had from `compute_loss`
        overrides: dict[str, Method] = {
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "prediction_step": self._prediction_step,
            "compute_loss": self._compute_loss,
        }
        if hasattr(trainer, "_get_num_items_in_batch"):
            overrides["_get_num_items_in_batch"] = self._count_labels
        super().__init__(trainer, overrides)
        reporter.note("Each rank's loss is weighted so that Trainer gets the gradients of the whole batch.")

    def _get_batch_samples(
        self, trainer: Any, original: Method, /, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Trainer counts the labels of a step's batches here, so it must not see the repeats."""
        self._last = None

        def batches() -> Iterator[Any]:
            for batch in epoch_iterator:
                size = padded_size(trainer.accelerator, trainer.callback_handler.train_dataloader, batch)
                if size is None:
                    yield batch
                elif (own := without_repeats(batch, size, self._may_cut())) is None:
                    problem = (
                        "Accelerate fills an epoch's last batch with repeated samples, and ddpfix cannot cut "
                        "them off."
                    )
                    fix = "Pass dataloader_drop_last=True to TrainingArguments."
                    self._advise(RANK_LOSS.finding(problem=problem, action="they count twice.", fix=fix))
                    yield batch
                else:
                    self._last = batch, own
                    yield own.counted

        samples, count = original(batches(), *args, **kwargs)
        if self._last is not None:  # the subclass's own code may not cope with an empty batch
            fetched, own = self._last
            samples = [fetched if each is own.counted else each for each in samples]
        return samples, count

    def _may_cut(self) -> bool:
        """A collective of the script's own would hang if the ranks' batches had different sizes."""
        gathers_rows = self._loss.gathers_rows
        return not self._has_own_steps if gathers_rows is None else not gathers_rows

    def _training_step(
        self, trainer: Any, original: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        batch, losses = RankBatch.whole(inputs), self._losses
        if self._last is not None and inputs is self._last[0]:
            batch, self._last = self._last[1], None
        with self._running(batch):
            loss = original(model, batch.inputs, *args, **kwargs)
        if self._losses == losses:
            problem = "This Trainer's training_step does not take its loss from self.compute_loss."
            action = "the ranks' losses are averaged, whatever their numbers of samples and labels."
            fix = "Compute the loss in compute_loss, and call that from training_step."
            self._advise(RANK_LOSS.finding(problem=problem, action=action, fix=fix))
        return loss

    def _prediction_step(
        self, trainer: Any, original: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Trainer gathers the predictions, repeats included. So the loss without them takes a second call."""
        if not is_in_evaluation_loop(CallStack()):  # the other ranks may not be calling
            return original(model, inputs, *args, **kwargs)

        def step(batch: RankBatch) -> Any:
            with self._running(batch):
                return original(model, batch.inputs, *args, **kwargs)

        whole = RankBatch.whole(inputs)
        size = padded_size(trainer.accelerator, trainer.callback_handler.eval_dataloader, inputs)
        if size is None:
            return step(whole)
        if self._has_own_steps:  # which may gather rows, and whose side effects must not happen twice
            return step(without_repeats(inputs, size, may_cut=False) or whole)
        own = without_repeats(inputs, size, self._may_cut()) or whole
        if args[0] if args else kwargs.get("prediction_loss_only"):
            return step(own)
        losses = self._losses
        loss, *predictions = step(whole)
        if self._losses > losses:  # with `generate`, the loss comes from elsewhere
            loss = step(own)[0]
        return loss, *predictions

    def _count_labels(
        self, trainer: Any, original: Method, /, batch_samples: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluation counts them inside its step."""
        batch = self._batch
        if batch is not None and batch.size.repeats and len(batch_samples) == 1:
            batch_samples = [batch.counted]
        return original(batch_samples, *args, **kwargs)

    @contextlib.contextmanager
    def _running(self, batch: RankBatch | None) -> Iterator[None]:
        before, self._batch = self._batch, batch
        try:
            yield
        finally:
            self._batch = before

    def _compute_loss(self, trainer: Any, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        batch, count = self._batch, args[3] if len(args) > 3 else kwargs.get(COUNT)
        if batch is None:  # outside a step, the other ranks may not be calling
            return original(*args, **kwargs)
        self._losses += 1
        if not (count is None or isinstance(count, torch.Tensor)):
            return original(*args, **kwargs)
        labels = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
        labelled = labels.ne(-100).sum() if isinstance(labels, torch.Tensor) else None
        trace = LossTrace(batch.size, count, trainer.args.average_tokens_across_devices)
        with (
            self._running(None),
            overridden(trainer.args, average_tokens_across_devices=False),  # or it multiplies by the ranks
            current_batch(trainer, batch.size) as epoch,
            self._loss.tracing(trace, labelled),
        ):
            result = original(*args, **kwargs)
        trace.has_gathered |= epoch.was_asked
        if isinstance(result, tuple):
            return self._loss.of_whole_batch(result[0], trace, labelled), *result[1:]
        return self._loss.of_whole_batch(result, trace, labelled)


def _is_from(code: object, *packages: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(packages)


def _is_compiled(trainer: Any) -> bool:
    return trainer.accelerator.state.dynamo_plugin.backend.name != "NO" or any(
        is_compiled_wrapper(each) or vars(each).get(COMPILED_CALL) for each in trainer.model.modules()
    )


def prepare_later_models(trainer: Any, prepare: Callable[[nn.Module], nn.Module]) -> None:
    """Trainer calls `model_init` again for each `train`, and drops the model that it had."""

    def call_model_init(trainer: Any, original: Method, /, *args: Any, **kwargs: Any) -> nn.Module:
        return prepare(original(*args, **kwargs))

    if getattr(trainer, "model_init", None) is not None:
        leave_later_models(trainer)
        MethodOverride(trainer, "call_model_init", call_model_init)


def leave_later_models(trainer: Any) -> None:
    if isinstance(override := vars(trainer).get("call_model_init"), MethodOverride):
        override.remove()
