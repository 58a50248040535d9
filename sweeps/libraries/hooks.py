"""Feature extractors built on forward hooks."""

import torch
from torch import nn

from ..subject import Batch
from .losses import Built, regression, squared_error


def _backbone() -> nn.Module:
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 2))


def torchextractor() -> Built:
    from torchextractor import Extractor

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        output, features = model(batch.floats(3, 8, 8))
        return squared_error(output, batch) + squared_error(features["2"], batch)

    return Extractor(_backbone(), ["0", "2"]), loss


class Distiller(nn.Module):
    """The package's getter is no module, so the model holds it beside the network that it hooks."""

    def __init__(self) -> None:
        from torch_intermediate_layer_getter import IntermediateLayerGetter

        super().__init__()
        self.backbone = _backbone()
        self.getter = IntermediateLayerGetter(self.backbone, {"2": "middle"})

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features, output = self.getter(images)
        return torch.cat([features["middle"].flatten(1), output], dim=1)


def intermediate_layer_getter() -> Built:
    return Distiller(), regression(3, 8, 8)


def vit_recorder() -> Built:
    from vit_pytorch import ViT
    from vit_pytorch.recorder import Recorder

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return sum(squared_error(each, batch) for each in model(batch.floats(3, 8, 8)))

    return Recorder(
        ViT(image_size=8, patch_size=4, num_classes=2, dim=16, depth=2, heads=2, mlp_dim=16)
    ), loss


BUILDERS = (torchextractor, intermediate_layer_getter, vit_recorder)
