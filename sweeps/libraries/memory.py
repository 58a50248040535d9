"""Networks with an external memory or a recurrent state."""

import torch
from torch import nn

from ..subject import Batch, Loss
from .losses import LENGTH, WORDS, Built, regression, squared_error, word_loss


def _first_output(*shape: int) -> Loss:
    return lambda model, batch: squared_error(model(batch.floats(*shape))[0], batch)


def dnc() -> Built:
    from dnc import DNC

    model = DNC(6, 8, num_hidden_layers=1, nr_cells=4, cell_size=4, read_heads=1, gpu_id=-1)
    return model, _first_output(3, 6)


def compressive_transformer() -> Built:
    from compressive_transformer_pytorch import CompressiveTransformer

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        _, memories, _ = model(batch.integers(1, WORDS, LENGTH))
        logits, _, reconstruction = model(batch.integers(1, WORDS, LENGTH), memories=memories)
        return word_loss(logits, batch) + reconstruction.mean()

    return CompressiveTransformer(WORDS, 16, LENGTH, depth=2, heads=2, cmem_ratio=2), loss


def product_key_memory() -> Built:
    from product_key_memory import PKM

    return PKM(16, heads=2, num_keys=8, topk=2, dim_head=8), regression(LENGTH, 16)


def ncps_liquid_cell() -> Built:
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return LTC(4, AutoNCP(8, 2), ode_unfolds=2), _first_output(3, 4)


def torchnlp_weight_drop() -> Built:
    from torchnlp.nn import WeightDropLSTM

    return WeightDropLSTM(4, 8, batch_first=True, weight_dropout=0.0), _first_output(LENGTH, 4)


def pytorch_tcn() -> Built:
    from pytorch_tcn import TCN

    return TCN(4, [8, 8], dropout=0.0), regression(4, 16)


BUILDERS = (
    dnc,
    compressive_transformer,
    product_key_memory,
    ncps_liquid_cell,
    torchnlp_weight_drop,
    pytorch_tcn,
)
