"""Diffusion networks, flows and quantizers."""

import torch
from torch import nn

from ..subject import Batch
from .losses import LENGTH, Built, squared_error

_BLOCKS = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}


def diffusers_unet() -> Built:
    from diffusers import UNet2DModel

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return squared_error(model(batch.floats(3, 8, 8), batch.integers(0, 100)).sample, batch)

    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    return UNet2DModel(**_BLOCKS, down_block_types=down, up_block_types=up), loss


def diffusers_conditional_unet() -> Built:
    from diffusers import UNet2DConditionModel

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        output = model(batch.floats(4, 8, 8), batch.integers(0, 100), batch.floats(3, 8))
        return squared_error(output.sample, batch)

    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    model = UNet2DConditionModel(
        **_BLOCKS, down_block_types=down, up_block_types=up, cross_attention_dim=8, attention_head_dim=2
    )
    model.enable_gradient_checkpointing()
    return model, loss


class Density(nn.Module):
    def __init__(self, flow: nn.Module) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return -self.flow.log_prob(points).mean()


def normflows_with_act_norm() -> Built:
    from normflows import NormalizingFlow, distributions, flows

    steps = [flows.ActNorm(3), flows.MaskedAffineAutoregressive(3, 8), flows.LULinearPermute(3)]
    flow = NormalizingFlow(distributions.DiagGaussian(3), steps)
    return Density(flow), lambda model, batch: model(batch.floats(3))


def vector_quantizer() -> Built:
    from vector_quantize_pytorch import VectorQuantize

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        quantized, _, commitment = model(batch.floats(LENGTH, 8))
        return squared_error(quantized, batch) + commitment.mean()

    return VectorQuantize(8, codebook_size=6, codebook_dim=4, sync_codebook=False), loss


BUILDERS = (diffusers_unet, diffusers_conditional_unet, normflows_with_act_norm, vector_quantizer)
