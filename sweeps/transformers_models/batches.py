"""The keyword arguments, labels included, for each kind of head."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from ..subject import Batch

LENGTH = 12
IMAGE_SIZE = 32
_WORDS = (5, 100)  # between the special tokens

Inputs = dict[str, Any]
MakeInputs = Callable[[Batch, PreTrainedConfig], Inputs]


def tokens(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {"input_ids": batch.integers(*_WORDS, LENGTH), "attention_mask": batch.mask(LENGTH).long()}


def token_labels(batch: Batch, config: PreTrainedConfig) -> Inputs:
    labels = batch.integers(*_WORDS, LENGTH).masked_fill(~batch.mask(LENGTH), -100)
    return {**tokens(batch, config), "labels": labels}


def translation(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**token_labels(batch, config), "decoder_input_ids": batch.integers(*_WORDS, LENGTH)}


def token_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    labels = batch.integers(0, 2, LENGTH).masked_fill(~batch.mask(LENGTH), -100)
    return {**tokens(batch, config), "labels": labels}


def text_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**tokens(batch, config), "labels": batch.integers(0, 2)}


def spans(batch: Batch, config: PreTrainedConfig) -> Inputs:
    ends = {"start_positions": batch.integers(0, 4), "end_positions": batch.integers(4, 8)}
    return {**tokens(batch, config), **ends}


def tokens_with(**shapes: tuple[int, ...]) -> MakeInputs:
    """Labelled tokens, and an input of floats under each of these names."""

    def inputs(batch: Batch, config: PreTrainedConfig) -> Inputs:
        return {
            **token_labels(batch, config),
            **{name: batch.floats(*shape) for name, shape in shapes.items()},
        }

    return inputs


def tokens_in_boxes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**token_classes(batch, config), "bbox": batch.floats(LENGTH, 4).sigmoid()}


def question_about_regions(batch: Batch, config: PreTrainedConfig) -> Inputs:
    regions = {"visual_feats": batch.floats(3, config.visual_feat_dim), "visual_pos": batch.floats(3, 4)}
    return {**text_classes(batch, config), **regions}


def codebooks(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {"labels": batch.integers(*_WORDS, LENGTH, config.num_codebooks)}


def images(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {"pixel_values": batch.floats(3, IMAGE_SIZE, IMAGE_SIZE)}


def image_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**images(batch, config), "labels": batch.integers(0, 2)}


def pixel_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**images(batch, config), "labels": batch.integers(0, 2, IMAGE_SIZE, IMAGE_SIZE)}


def captions(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {**images(batch, config), **tokens(batch, config), "return_loss": True}


def video_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    frames = batch.floats(config.num_frames, 3, IMAGE_SIZE, IMAGE_SIZE)
    return {"pixel_values": frames, "labels": batch.integers(0, 2)}


def transcribed_waves(batch: Batch, config: PreTrainedConfig) -> Inputs:
    labels = batch.integers(5, 30, 6).masked_fill(~batch.mask(6), -100)
    return {"input_values": batch.floats(400), "attention_mask": batch.mask(400).long(), "labels": labels}


def spectrogram_classes(batch: Batch, config: PreTrainedConfig) -> Inputs:
    return {
        "input_values": batch.floats(config.max_length, config.num_mel_bins),
        "labels": batch.integers(0, 2),
    }


def transcribed_frames(*shape: int) -> MakeInputs:
    def inputs(batch: Batch, config: PreTrainedConfig) -> Inputs:
        labels = batch.integers(5, 30, 6).masked_fill(~batch.mask(6), -100)
        return {"input_features": batch.floats(*shape), "labels": labels}

    return inputs
