"""torchvision's segmentation models. They return a dict of scores for each pixel."""

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.segmentation import FCN, LRASPP, DeepLabV3
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.models.segmentation.fcn import FCNHead

from ..libraries.losses import Built
from ..subject import Batch
from .backbones import WIDTH, features

_SIZE = 32
_CLASSES = 3


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    scores, labels = model(batch.floats(3, _SIZE, _SIZE)), batch.integers(0, _CLASSES, _SIZE, _SIZE)
    return sum(functional.cross_entropy(each, labels) for each in scores.values())


def _without_dropout(model: nn.Module) -> Built:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return model, _loss


def fcn() -> Built:
    heads = FCNHead(WIDTH, _CLASSES), FCNHead(WIDTH, _CLASSES)
    return _without_dropout(FCN(features(middle="aux", high="out"), *heads))


def deeplabv3() -> Built:
    head = nn.Sequential(ASPP(WIDTH, [1, 2], WIDTH), nn.Conv2d(WIDTH, _CLASSES, 1))
    return _without_dropout(DeepLabV3(features(middle="aux", high="out"), head, FCNHead(WIDTH, _CLASSES)))


def lraspp() -> Built:
    return LRASPP(features(low="low", high="high"), WIDTH, WIDTH, _CLASSES, WIDTH), _loss


BUILDERS = (fcn, deeplabv3, lraspp)
