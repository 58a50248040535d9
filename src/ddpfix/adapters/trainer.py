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
from ..epochs.record import BatchSize, current_batch
from ..integrations.transformers import COUNT, RANK_LOSS
from ..reporting import Reporter
from ..torch_private.modules import COMPILED_CALL, is_compiled_wrapper
from ..wrapping import inside_wrappers
from .last_batch import PaddedBatch, own_samples, rows_of, without_repeats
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
        self._loss = RankLoss(self._advise, _is_compiled(trainer))
        self._has_own_loss = any(
            getattr(inspect.unwrap(getattr(trainer, name)), "__module__", None) != "transformers.trainer"
            for name in ("training_step", "compute_loss")
        )
        self._padded: PaddedBatch | None = None  # from when it is fetched until its step
        self._batch: BatchSize | None = None  # of the running step, unless `compute_loss` is running
        self._labelled: torch.Tensor | None = None  # how many labels it has
        overrides: dict[str, Method] = {
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._step,
            "prediction_step": self._step,
            "compute_loss": self._compute_loss,
        }
        super().__init__(trainer, overrides)
        reporter.note("Each rank's loss is weighted so that Trainer gets the gradients of the whole batch.")

    def _get_batch_samples(
        self, trainer: Any, original: Method, /, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Trainer counts the labels of a step's batches here, so it must not see the repeats."""
        self._padded = None

        def batches() -> Iterator[Any]:
            for batch in epoch_iterator:
                if (own := own_samples(trainer, batch)) is None:
                    yield batch
                else:
                    self._padded = without_repeats(batch, own)
                    yield self._padded.trimmed

        samples, count = original(batches(), *args, **kwargs)
        if self._padded is not None:  # the subclass's own code may not cope with an empty batch
            samples = [self._padded.whole if each is self._padded.trimmed else each for each in samples]
        return samples, count

    def _step(
        self, trainer: Any, original: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        size = BatchSize(rows_of(inputs))
        if self._padded is not None and inputs is self._padded.whole:
            inputs, size = self._last_batch(self._padded)
            self._padded = None
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        self._labelled = labels.ne(-100).sum() if isinstance(labels, torch.Tensor) else None
        with self._running(size):
            return original(model, inputs, *args, **kwargs)

    def _last_batch(self, padded: PaddedBatch) -> tuple[Any, BatchSize]:
        rows = rows_of(padded.whole)
        if not padded.own:  # it runs all the same, with no weight
            return padded.whole, BatchSize(rows, rows)
        # A collective of the script's own would hang if the ranks' batches had different sizes.
        gathers_rows = self._loss.gathers_rows
        may_trim = not self._has_own_loss if gathers_rows is None else not gathers_rows
        if may_trim and padded.trimmed is not padded.whole:
            return padded.trimmed, BatchSize(padded.own)
        problem = (
            "Accelerate fills an epoch's last batch with repeated samples, and ddpfix cannot cut them off."
        )
        fix = "Pass dataloader_drop_last=True to TrainingArguments."
        self._advise(RANK_LOSS.finding(problem=problem, action="they count twice.", fix=fix))
        return padded.whole, BatchSize(rows)

    @contextlib.contextmanager
    def _running(self, batch: BatchSize | None) -> Iterator[None]:
        before, self._batch = self._batch, batch
        try:
            yield
        finally:
            self._batch = before

    def _compute_loss(self, trainer: Any, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        # Outside a step, the other ranks may not be calling.
        batch, count = self._batch, kwargs.get(COUNT)
        if batch is None or not (count is None or isinstance(count, torch.Tensor)):
            return original(*args, **kwargs)
        trace, labelled = LossTrace(batch, count, trainer.args.average_tokens_across_devices), self._labelled
        with (
            self._running(None),
            overridden(trainer.args, average_tokens_across_devices=False),  # or it multiplies by the ranks
            current_batch(trainer, batch) as epoch,
            self._loss.tracing(trace, labelled),
        ):
            result = original(*args, **kwargs)
        trace.has_gathered |= epoch.was_asked
        if isinstance(result, tuple):
            return self._loss.of_whole_batch(result[0], trace, labelled), *result[1:]
        return self._loss.of_whole_batch(result, trace, labelled)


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
