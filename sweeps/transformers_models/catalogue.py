"""Which architectures are swept, and with which head."""

import copy
import functools
from collections.abc import Iterator

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from ..processes import Failure
from ..subject import Batch, Excluded, Loss, Subject
from . import batches
from .batches import MakeInputs
from .entry import Entry
from .settings import OTHER_MEDIA, TEXT
from .shrinking import shrunk

_MOST_WEIGHTS = 4_000_000
# A text architecture is one that has any of these heads. It gets the first.
_TEXT_HEADS: dict[str, MakeInputs] = {
    "SEQ_TO_SEQ_CAUSAL_LM": batches.translation,
    "MASKED_LM": batches.token_labels,
    "CAUSAL_LM": batches.token_labels,
    "TOKEN_CLASSIFICATION": batches.token_classes,
    "SEQUENCE_CLASSIFICATION": batches.text_classes,
    "QUESTION_ANSWERING": batches.spans,
    "TEXT_ENCODING": batches.tokens,
}


def subjects() -> list[Subject]:
    return [*_text_subjects(), *_other_subjects()]


def _classes(head: str) -> dict[str, str]:
    names = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {name: each if isinstance(each, str) else each[0] for name, each in names.items()}


def _text_subjects() -> Iterator[Subject]:
    heads = {
        name: (class_name, inputs)
        for head, inputs in reversed(_TEXT_HEADS.items())
        for name, class_name in _classes(head).items()
    }
    # Some classes have two names, such as llama4 and llama4_text, and count once.
    names = {class_name: name for name, (class_name, _) in sorted(heads.items())}
    for name in sorted(names.values()):
        class_name, inputs = heads[name]
        entry = TEXT.get(name, Entry())
        yield Subject(
            name, "text", functools.partial(_build, entry.head or class_name, entry.inputs or inputs, entry)
        )


def _other_subjects() -> Iterator[Subject]:
    for kind, entries in OTHER_MEDIA.items():
        for name, entry in entries.items():
            yield Subject(name, kind, functools.partial(_build, entry.head, entry.inputs, entry))


def _build(class_name: str, inputs: MakeInputs, entry: Entry) -> tuple[nn.Module, Loss]:
    if entry.excluded:
        raise Excluded(entry.excluded)
    model_class = getattr(transformers, class_name)
    config = _toy_config(model_class, entry)
    torch.manual_seed(0)  # only the first build imports and outlines, which may draw numbers

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        output = model(**inputs(batch, config))
        if output.get("loss") is not None:
            return output["loss"]
        return (output[0] - batch.floats(*output[0].shape[1:])).square().mean()

    return model_class(copy.deepcopy(config)), loss


@functools.cache
def _toy_config(model_class: type[PreTrainedModel], entry: Entry) -> PreTrainedConfig:
    try:
        config = shrunk(entry.default() if entry.default else model_class.config_class(), entry.settings)
        with torch.device("meta"):  # it may still be huge
            outline = model_class(copy.deepcopy(config))
    except Exception as error:
        raise Excluded(f"cannot be shrunk: {Failure.of(error).message}") from error
    if (size := sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))) > _MOST_WEIGHTS:
        raise Excluded(f"cannot be shrunk: {size / 1e6:.0f} million weights are left")
    return config
