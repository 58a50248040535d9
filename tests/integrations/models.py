"""A healthy model and one for each kind of fault, in a form that every framework can train.

All samples together make one optimizer step, so the right weights do not depend on how a framework
shuffles, shards or accumulates them.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..oracle import fit, weights_of

STEPS = 4
SAMPLES = 16
WIDTH = 8


def dataset():
    x = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(0))
    x[5, 0] = 4
    return [{"x": row, "labels": row[1:4].argmax()} for row in x]


def optimizer_for(model):
    # SGD shows a wrongly scaled gradient; decay and momentum show zeros in place of None.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def one_device_weights(model, samples=None, steps=STEPS):
    """The oracle: a plain loop on the CPU, with no framework and no ddpfix."""
    batch = torch.utils.data.default_collate(samples or dataset())

    def step(model, index, rank):
        if isinstance(model, Healthy):
            model.before_step(model, index)
            model.loss_of(model, model, batch).backward()
        else:
            model(**batch).loss.backward()

    return weights_of(fit(model, step, steps=steps, optimizer=optimizer_for(model)))


class Healthy(nn.Module):
    finding = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 3)

    def forward(self, x, labels):
        logits = self.last(self.hidden(x).tanh())
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def hidden(self, x):
        return self.first(x)

    @staticmethod
    def loss_of(wrapper, model, batch):
        """The script's part of a step. `wrapper` is what the framework made of `model`."""
        return wrapper(**batch)["loss"].mean()

    @staticmethod
    def before_step(model, step):
        """The script's callback."""


class Probe(Healthy):
    finding = "dtype-probe"

    def hidden(self, x):
        return self.first(x.to(next(self.parameters()).dtype))


class Capture(Healthy):
    finding = "captured-submodule"

    def __init__(self):
        super().__init__()
        self.stages = [self.first.forward]

    def hidden(self, x):
        return self.stages[0](x)


class Stray(Healthy):
    finding = "stray-tensor"

    def __init__(self):
        super().__init__()
        self.mixing = torch.ones(WIDTH, WIDTH).tril() / 2

    def hidden(self, x):
        return self.first(x @ self.mixing + torch.linspace(0, 1, WIDTH))


class SideLoss(Healthy):
    finding = "lost-state"

    def hidden(self, x):
        hidden = self.first(x)
        self.penalty = hidden.square().mean()
        return hidden

    @staticmethod
    def loss_of(wrapper, model, batch):
        return Healthy.loss_of(wrapper, model, batch) + model.penalty


class Unused(Healthy):
    finding = "unused-parameter"

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, WIDTH)


class Branch(Unused):
    """One sample takes the branch, so one rank does, in one of its micro-batches."""

    def hidden(self, x):
        is_rare = x[:, :1] > 3
        return self.first(torch.where(is_rare, self.spare(x), x) if is_rare.any() else x)


class Outside(Unused):
    finding = "used-outside-forward"

    @staticmethod
    def loss_of(wrapper, model, batch):
        return Healthy.loss_of(wrapper, model, batch) + model.spare(batch["x"]).square().mean()


class Reentrant(Healthy):
    finding = "reentrant-backward"

    def hidden(self, x):
        x = self.first(x)
        return checkpoint(self.first, x, use_reentrant=True) if x.requires_grad else self.first(x)


class Bypass(Healthy):
    finding = "forward-bypassed"

    @staticmethod
    def loss_of(wrapper, model, batch):
        return nn.functional.cross_entropy(model.last(model.first(batch["x"]).tanh()), batch["labels"])


class Unfrozen(Healthy):
    finding = "parameters-changed"

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)

    @staticmethod
    def before_step(model, step):
        model.first.requires_grad_(step >= 2)


FOR_REPLICAS = [Healthy, Probe, Capture, Stray, SideLoss, Unused, Branch, Outside, Reentrant, Unfrozen]
FOR_RANKS = [Healthy, Stray, Unused, Branch, Outside, Reentrant, Bypass, Unfrozen]
