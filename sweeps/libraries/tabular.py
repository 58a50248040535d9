"""Models of tables and of clicks."""

import torch
from torch import nn

from ..subject import Batch
from .losses import Built, squared_error


def tabnet() -> Built:
    from pytorch_tabnet.tab_network import TabNet

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        output, entropy = model(batch.floats(6))
        return squared_error(output, batch) - 1e-3 * entropy.mean()

    return TabNet(6, 2, n_steps=2, group_attention_matrix=torch.eye(6)), loss


def tab_transformer() -> Built:
    from tab_transformer_pytorch import TabTransformer

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return squared_error(model(batch.integers(0, 4, 3), batch.floats(3)), batch)

    return TabTransformer(categories=(4, 5, 6), num_continuous=3, dim=8, depth=1, heads=2), loss


def torchfm_deep() -> Built:
    from torchfm.model.dfm import DeepFactorizationMachineModel

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return squared_error(model(batch.integers(0, 4, 3)), batch)

    return DeepFactorizationMachineModel([4, 5, 6], embed_dim=4, mlp_dims=[8], dropout=0.0), loss


BUILDERS = (tabnet, tab_transformer, torchfm_deep)
