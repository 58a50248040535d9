"""A transformers model and a batch for it, from its configuration alone: faults do not lie in weights."""

import inspect
import os
from typing import Any

import torch
from torch import nn

from .terminal import CommandError

_BATCH, _TOKENS, _CHOICES = 4, 10, 3
_SAMPLES_OF_AUDIO = 16000
_CLASSIFIERS = tuple(f"For{kind}Classification" for kind in ("Sequence", "Image", "Audio", "Video"))
_LANGUAGE_MODELS = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForPreTraining")


def load_from_transformers(name: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # on seeing CUDA it would fetch kernels that need a driver
    try:
        import transformers
    except ImportError:
        raise CommandError("--hf needs transformers. Run `pip install transformers`.") from None
    name = os.path.expanduser(name)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise CommandError(f"the folder {name} has no config.json, as save_pretrained writes.")
    if not os.path.exists(name) and (os.path.isabs(name) or name.startswith(".")):
        raise CommandError(f"there is no folder {name}.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = _model_for(config, transformers)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise CommandError(f"transformers could not build {name}: {type(error).__name__}: {reason}") from None
    return model.float().train(), _batch_for(model)


def _model_for(config: Any, transformers: Any) -> Any:
    config._experts_implementation = "eager"  # the grouped kernels ask the driver what the GPU can do
    for architecture in config.architectures or ():
        if kind := getattr(transformers, architecture, None):
            if (
                architecture.endswith("ForSequenceClassification")
                and _setting(config, "pad_token_id") is None
            ):
                config.pad_token_id = 0  # decoders refuse a batch without one
            return kind(config)
    return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _setting(config: Any, name: str, default: Any = None) -> Any:
    """From the configuration, or from that of its text, vision, encoder or decoder part."""
    parts = (getattr(config, part, None) for part in ("text_config", "vision_config", "encoder", "decoder"))
    values = (getattr(part, name, None) for part in (config, *parts))
    return next((value for value in values if value is not None), default)


def _batch_for(model: Any) -> dict[str, torch.Tensor]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    makers = {
        "input_ids": _text,
        "pixel_values": _images,
        "input_values": _sound,
        "input_features": _spectra,
    }
    if model.main_input_name not in makers:
        raise CommandError(
            f"--hf cannot make up {model.main_input_name} for {type(model).__name__}. Write a function that "
            "returns (model, example), and run `ddpfix check FILE.py:FUNCTION`."
        )
    names = {model.main_input_name}
    # Two towers, as in CLIP. A model that mixes images into its text would want placeholder tokens.
    if hasattr(model, "get_text_features"):
        names |= makers.keys() & accepted.keys()
    batch = {name: make(config) for name, make in makers.items() if name in names}
    if "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = _text(config)
    if type(model).__name__.endswith("ForMultipleChoice"):
        batch = {name: tensor[:, None].repeat(1, _CHOICES, 1) for name, tensor in batch.items()}
    return batch | _labels(model, batch)


def _labels(model: Any, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The keywords that make forward compute its loss. A head that is not known here gets none."""
    config, name = model.config, type(model).__name__
    accepted = inspect.signature(model.forward).parameters
    ids = batch.get("decoder_input_ids", batch.get("input_ids"))
    if "start_positions" in accepted and ids is not None:
        return {side: torch.randint(ids.size(1), (_BATCH,)) for side in ("start_positions", "end_positions")}
    if "labels" not in accepted:
        return {}
    if name.endswith("ForMultipleChoice"):
        return {"labels": torch.randint(_CHOICES, (_BATCH,))}
    if name.endswith("ForNextSentencePrediction"):
        return {"labels": torch.randint(2, (_BATCH,))}
    if name.endswith("ForTokenClassification") and ids is not None:
        return {"labels": torch.randint(config.num_labels, ids.shape)}
    if name.endswith("ForSemanticSegmentation") and config.num_labels > 1:
        return {"labels": torch.randint(config.num_labels, batch["pixel_values"][:, 0].shape)}
    if name.endswith("ForCTC"):
        return {"labels": torch.randint(1, config.vocab_size, (_BATCH, _CHOICES))}
    if name.endswith(_CLASSIFIERS):
        if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
            return {"labels": torch.rand(_BATCH, config.num_labels)}
        return {"labels": torch.randint(config.num_labels, (_BATCH,))}
    if ids is None or not (name.endswith(_LANGUAGE_MODELS) or model.can_generate()):
        return {}
    pairs = (key for key in ("next_sentence_label", "sentence_order_label") if key in accepted)
    is_discriminator = model.get_output_embeddings() is None and name.endswith("ForPreTraining")
    return {
        "labels": ids % 2 if is_discriminator else ids.clone(),
        **{key: torch.randint(2, (_BATCH,)) for key in pairs},
    }


def _text(config: Any) -> torch.Tensor:
    words, end = _setting(config, "vocab_size", 256), _setting(config, "eos_token_id")
    positions = _setting(config, "max_position_embeddings", 0)
    ids = torch.randint(words, (_BATCH, min(_TOKENS, positions - 2) if positions > 2 else _TOKENS))
    if isinstance(end, int) and 0 <= end < words:  # classifiers look for exactly one in each row
        ids[ids == end] = (end + 1) % words
        ids[:, -1] = end
    return ids


def _images(config: Any) -> torch.Tensor:
    size = _setting(config, "image_size", 224)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    return torch.randn(_BATCH, *frames, _setting(config, "num_channels", 3), *sides)


def _sound(config: Any) -> torch.Tensor:
    if hasattr(config, "num_mel_bins"):  # the audio spectrogram transformer
        return torch.randn(_BATCH, _setting(config, "max_length", 1024), config.num_mel_bins)
    return torch.randn(_BATCH, _SAMPLES_OF_AUDIO)


def _spectra(config: Any) -> torch.Tensor:
    if hasattr(config, "num_mel_bins"):  # Whisper, which takes one length only
        return torch.randn(_BATCH, config.num_mel_bins, 2 * _setting(config, "max_source_positions", 1500))
    width = _setting(config, "feature_projection_input_dim") or _setting(config, "input_feat_per_channel", 80)
    return torch.randn(_BATCH, 100, width)
