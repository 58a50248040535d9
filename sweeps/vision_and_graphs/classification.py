"""A spread of timm's families, each made narrow and shallow by its own arguments."""

from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional

from ..libraries.losses import Built
from ..subject import Batch
from ..training import batch_norms

_SIZE = 64
_CLASSES = 3
_FLAT = {"img_size": _SIZE, "embed_dim": 16, "depth": 2, "num_heads": 2}
_WINDOWS = {"img_size": _SIZE, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
_NO_DROP_PATH = {"drop_path_rate": 0.0}

MODELS: dict[str, dict[str, Any]] = {
    "test_resnet": {},
    "test_efficientnet_evos": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_mambaout": {},
    "vit_tiny_patch16_224": _FLAT,
    "deit_tiny_distilled_patch16_224": _FLAT,
    "beit_base_patch16_224": _FLAT,
    "eva02_tiny_patch14_224": {**_FLAT, "patch_size": 16},
    "cait_xxs24_224": _FLAT,
    "xcit_nano_12_p16_224": _FLAT,
    "swin_tiny_patch4_window7_224": {**_WINDOWS, **_NO_DROP_PATH},
    "swinv2_tiny_window8_256": {**_WINDOWS, **_NO_DROP_PATH},
    "levit_128s": {"img_size": _SIZE, "embed_dim": (16, 32), "depth": (1, 1), "num_heads": (2, 2)},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1), "embed_dims": (8, 8, 10, 16)},
}


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return functional.cross_entropy(model(batch.floats(3, _SIZE, _SIZE)), batch.integers(0, _CLASSES))


def build(name: str) -> Built:
    model = timm.create_model(name, num_classes=_CLASSES, **MODELS[name])
    if name.startswith("xcit"):
        # torch's CPU kernel for batch norm gives wrong gradients for one sample whose gradient arrives with
        # the channels last. Flattening makes that gradient contiguous.
        for layer in batch_norms(model):
            layer.register_forward_hook(lambda layer, args, output: output.flatten().view(output.shape))
    return model, _loss
