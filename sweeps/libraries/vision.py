"""Image models."""

from torch import nn

from .losses import Built, regression


def efficientnet() -> Built:
    from efficientnet_pytorch import EfficientNet

    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "image_size": 64, "num_classes": 2}
    model = EfficientNet.from_name("efficientnet-b0", **sizes, dropout_rate=0.0, drop_connect_rate=0.0)
    return model, regression(3, 64, 64)


def vit_distillation() -> Built:
    from vit_pytorch.distill import DistillableViT, DistillWrapper

    student = DistillableViT(image_size=8, patch_size=4, num_classes=3, dim=16, depth=1, heads=2, mlp_dim=16)
    model = DistillWrapper(student=student, teacher=nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))
    return model, lambda model, batch: model(batch.floats(3, 8, 8), batch.integers(0, 3))


BUILDERS = (efficientnet, vit_distillation)
