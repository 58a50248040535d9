"""Narrow backbones for torchvision's heads, since its own have millions of weights."""

from collections import OrderedDict

from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

WIDTH = 8


def stages(norm: type[nn.Module]) -> nn.Sequential:
    """Each of `low`, `middle` and `high` halves the image."""
    widths = {"stem": 3, "low": WIDTH, "middle": WIDTH, "high": WIDTH}
    return nn.Sequential(
        OrderedDict(
            (name, Conv2dNormActivation(width, WIDTH, stride=1 if name == "stem" else 2, norm_layer=norm))
            for name, width in widths.items()
        )
    )


def features(norm: type[nn.Module] = nn.BatchNorm2d, **names: str) -> nn.Module:
    """Returns a dict, with the output of each of these stages under the name that is given for it."""
    return IntermediateLayerGetter(stages(norm), names)


def pyramid(width: int = WIDTH) -> nn.Module:
    """Three levels. Its batch norm is frozen, as in torchvision's pretrained detectors."""
    return BackboneWithFPN(stages(FrozenBatchNorm2d), {"middle": "0", "high": "1"}, [WIDTH, WIDTH], width)
