"""Reversible, mixture-of-experts and continuous-depth layers."""

import torch
from torch import nn

from ..subject import Batch
from .losses import LENGTH, WORDS, Built, language_modelling, regression, squared_error


def reformer() -> Built:
    from reformer_pytorch import ReformerLM

    return ReformerLM(WORDS, 16, depth=2, max_seq_len=16, heads=2, use_full_attn=True), language_modelling()


def reformer_with_hashing() -> Built:
    from reformer_pytorch import ReformerLM

    model = ReformerLM(WORDS, 16, depth=1, max_seq_len=16, heads=2, bucket_size=4, n_hashes=2, causal=True)
    return model, language_modelling(16)


def performer_reversible() -> Built:
    from performer_pytorch import PerformerLM

    sizes = {"num_tokens": WORDS, "max_seq_len": LENGTH, "dim": 16, "depth": 2, "heads": 2, "dim_head": 8}
    return PerformerLM(**sizes, reversible=True), language_modelling()


def revtorch() -> Built:
    from revtorch import ReversibleBlock, ReversibleSequence

    def half() -> nn.Module:
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    blocks = nn.ModuleList(ReversibleBlock(half(), half()) for _ in range(2))
    return nn.Sequential(nn.Linear(6, 8), ReversibleSequence(blocks), nn.Linear(8, 2)), regression(6)


def mixture_of_experts() -> Built:
    from mixture_of_experts import MoE

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        output, balance = model(batch.floats(LENGTH, 16))
        return squared_error(output, batch) + balance.mean()

    return MoE(16, num_experts=4, hidden_dim=16, second_policy_train="all"), loss


class Dynamics(nn.Linear):
    def forward(self, time: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return super().forward(state).tanh()


class NeuralOde(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.dynamics = nn.Linear(6, 4), Dynamics(4, 4)
        self.times = torch.tensor([0.0, 0.5, 1.0])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from torchdiffeq import odeint_adjoint

        return odeint_adjoint(self.dynamics, self.encoder(x), self.times.to(x), method="rk4")[-1]


def torchdiffeq_adjoint() -> Built:
    return NeuralOde(), regression(6)


BUILDERS = (
    reformer,
    reformer_with_hashing,
    performer_reversible,
    revtorch,
    mixture_of_experts,
    torchdiffeq_adjoint,
)
