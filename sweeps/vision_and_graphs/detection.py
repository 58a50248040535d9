"""torchvision's detectors. They take a list of images and a list of targets, and return a dict of losses."""

import functools
from typing import Any

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.ssdlite import SSDLiteHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from ..libraries.losses import Built
from ..subject import Batch
from .backbones import WIDTH, features, pyramid

_SIZE = 32
_CLASSES = 3
_KEYPOINTS = 2
_SIZES = {"min_size": _SIZE, "max_size": 2 * _SIZE}
_ANCHORS = ((8,), (16,), (32,))


def _target(batch: Batch, boxes: int, width: int) -> dict[str, torch.Tensor]:
    corners, sides = torch.rand(2, boxes, 2, generator=batch.generator) * 10
    points = (corners + 4)[:, None] + torch.arange(_KEYPOINTS)[:, None]
    target = {
        "boxes": torch.cat([corners, corners + sides + 10], dim=1),
        "labels": torch.randint(1, _CLASSES, (boxes,), generator=batch.generator),
        "masks": torch.randint(2, (boxes, _SIZE, width), generator=batch.generator, dtype=torch.uint8),
        "keypoints": torch.cat([points, torch.ones(boxes, _KEYPOINTS, 1)], dim=2),
    }
    return {name: each.to(batch.device) for name, each in target.items()}


def _loss(model: nn.Module, batch: Batch, widening: int = 0) -> torch.Tensor:
    widths = [_SIZE + widening * (row // 2) for row in range(batch.rows)]
    images = [torch.rand(3, _SIZE, width, generator=batch.generator).to(batch.device) for width in widths]
    counts = [1 + row % 3 if batch.is_ragged else 2 for row in range(batch.rows)]
    targets = [_target(batch, count, width) for count, width in zip(counts, widths, strict=True)]
    return sum(model(images, targets).values())


def _pooler() -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1"], output_size=2, sampling_ratio=1)


def _two_stages() -> dict[str, Any]:
    """Every anchor and every proposal is sampled, so that the loss does not depend on the draw."""
    return {
        **_SIZES,
        "rpn_anchor_generator": AnchorGenerator(_ANCHORS, ((1.0,),) * 3),
        "rpn_post_nms_top_n_train": 8,
        "box_roi_pool": _pooler(),
        "box_head": TwoMLPHead(4 * WIDTH, 16),
        "box_predictor": FastRCNNPredictor(16, _CLASSES),
    }


def faster_rcnn() -> Built:
    return detection.FasterRCNN(pyramid(), **_two_stages()), _loss


def faster_rcnn_that_samples() -> Built:
    samples = {"rpn_batch_size_per_image": 16, "box_batch_size_per_image": 4}
    return detection.FasterRCNN(pyramid(), **_two_stages(), **samples), _loss


def mask_rcnn() -> Built:
    masks = {
        "mask_roi_pool": _pooler(),
        "mask_head": MaskRCNNHeads(WIDTH, [WIDTH], 1),
        "mask_predictor": MaskRCNNPredictor(WIDTH, WIDTH, _CLASSES),
    }
    return detection.MaskRCNN(pyramid(), **_two_stages(), **masks), _loss


def keypoint_rcnn() -> Built:
    keypoints = {
        "keypoint_roi_pool": _pooler(),
        "keypoint_head": KeypointRCNNHeads(WIDTH, [WIDTH]),
        "keypoint_predictor": KeypointRCNNPredictor(WIDTH, _KEYPOINTS),
    }
    return detection.KeypointRCNN(pyramid(), **_two_stages(), **keypoints), _loss


def retinanet() -> Built:
    anchors = AnchorGenerator(_ANCHORS, ((0.5, 1.0, 2.0),) * 3)
    return detection.RetinaNet(pyramid(), _CLASSES, **_SIZES, anchor_generator=anchors), _loss


def retinanet_on_mixed_sizes() -> Built:
    """The model pads every image to the largest of its batch."""
    return retinanet()[0], functools.partial(_loss, widening=12)


def fcos() -> Built:
    anchors = AnchorGenerator(((4,), (8,), (16,)), ((1.0,),) * 3)
    # Its head normalises 32 groups of channels.
    return detection.FCOS(pyramid(32), _CLASSES, **_SIZES, anchor_generator=anchors), _loss


def _single_shot(norm: type[nn.Module], head: nn.Module | None) -> Built:
    backbone = features(norm, middle="0", high="1")
    backbone.out_channels = [WIDTH, WIDTH]
    return SSD(backbone, DefaultBoxGenerator([[2], [2]]), (_SIZE, _SIZE), _CLASSES, head=head), _loss


def ssd() -> Built:
    return _single_shot(FrozenBatchNorm2d, None)


def ssdlite() -> Built:
    return _single_shot(nn.BatchNorm2d, SSDLiteHead([WIDTH, WIDTH], [4, 4], _CLASSES, nn.BatchNorm2d))


BUILDERS = (
    faster_rcnn,
    faster_rcnn_that_samples,
    mask_rcnn,
    keypoint_rcnn,
    retinanet,
    retinanet_on_mixed_sizes,
    fcos,
    ssd,
    ssdlite,
)
