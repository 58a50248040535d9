"""Random models and scripts that are right without ddpfix. `run` gives all that such a script can see."""

import copy
import inspect
import io
import random
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

WIDTH = 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _count_calls(net, h, step):
    net.calls += 1
    return h * (1 + 0.1 * net.calls)


def _count_on_class(net, h, step):
    type(net).class_calls += 1
    return h * (1 + 0.1 * net.class_calls)


def _running_mean(net, h, step):
    net.running.mul_(0.9).add_(h.detach().mean(0), alpha=0.1)
    return h


def _array(net, h, step):
    net.visits[: len(h)] += 1
    return h


def _initialise_once(net, h, step):
    if not net.is_ready:
        net.gain.data.copy_(1 + h.detach().abs().amax(0))
        net.is_ready = True
    return h * net.gain


# Each takes the model, the hidden state and the step number. These treat samples alone, and keep no state.
STATELESS = [
    lambda net, h, step: net.layer(h).tanh(),
    lambda net, h, step: h + net.layer(h) * (step % 2),
    lambda net, h, step: net.rnn(h[None])[0][0],
    lambda net, h, step: checkpoint(net.layer, h, use_reentrant=False),
    lambda net, h, step: Reversed.apply(h),
    lambda net, h, step: h + (h.sin() - h).detach(),
    lambda net, h, step: h * net.settings["scale"] + h.new_tensor(net.table),
    lambda net, h, step: functional.layer_norm(h + 1, [WIDTH], eps=0.1),
]
STATEFUL = [
    _count_calls,
    _count_on_class,
    _running_mean,
    _array,
    _initialise_once,
    lambda net, h, step: net.log.append(h.mean().item()) or h,
    lambda net, h, step: net.log.extend(h[:, 0].tolist()) or h,
    lambda net, h, step: net.counts.update([len(net.log)]) or h,
    lambda net, h, step: setattr(net, "last", h.detach()) or h,
    lambda net, h, step: h * random.uniform(0.5, 1),
    lambda net, h, step: net.layer(h) if np.random.rand() < 0.5 else h,
    lambda net, h, step: h + torch.rand(WIDTH).to(h),
    lambda net, h, step: h * net.generator.random(),
    lambda net, h, step: h.to(next(net.parameters()).dtype),
    lambda net, h, step: net.captured(h),
    lambda net, h, step: h - h.mean(0),
    lambda net, h, step: h.softmax(0) if step >= 2 else h,
    lambda net, h, step: h + h.roll(1, 0),
]


@dataclass
class Output:
    hidden: torch.Tensor
    loss: torch.Tensor


class Batch:
    def __init__(self, x):
        self.x = x

    def __call__(self):
        return self.x


# How the script packs a batch, and how forward unpacks it. Stock DataParallel can split the first two.
INPUTS = [
    (lambda x: x, lambda given: given),
    (lambda x: {"x": x, "name": "train"}, lambda given: given["x"]),
    (Batch, lambda given: given()),
    (list, torch.stack),
    (lambda x: torch.stack([x, 2 * x]), lambda given: given.cumsum(0)[-1]),
]
# What forward returns, and how the script finds the hidden state and the loss in it.
OUTPUTS = [
    (lambda h: h, lambda out: (out, out.square().mean())),
    (lambda h: {"h": h, "each": h.square().sum(1)}, lambda out: (out["h"], out["each"].mean())),
    (lambda h: (h.square().mean(), h), lambda out: (out[1], out[0])),
    (lambda h: Output(h, h[h > -0.2].sum() / len(h)), lambda out: (out.hidden, out.loss)),
    (lambda h: h.T, lambda out: (out, out.abs().mean())),
]


def model_class(layers, unpack, pack):
    class Base(nn.Module):
        def encode(self, x):
            return self.first(x)

    class Net(Base):
        class_calls = 0

        def __init__(self):
            super().__init__()
            self.first, self.layer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.rnn, self.gain = nn.GRU(WIDTH, WIDTH), nn.Parameter(torch.ones(WIDTH))
            self.register_buffer("running", torch.zeros(WIDTH))
            self.calls, self.log, self.counts, self.last, self.is_ready = 0, [], Counter(), None, False
            self.visits, self.table, self.settings = np.zeros(9), np.arange(WIDTH) / 9, {"scale": 0.5}
            self.generator, self.captured = np.random.default_rng(0), self.layer.forward

        def encode(self, x):
            return super(type(self), self).encode(x).tanh()

        def forward(self, given, step=0):
            hidden = self.encode(unpack(given))
            for layer in layers:
                hidden = layer(self, hidden, step)
            return pack(hidden)

    return Net


def _evaluate(script):
    with torch.no_grad():
        return script.call(script.wrapped.eval()), script.wrapped.train() and None


def _save_and_load(script):
    file = io.BytesIO()
    torch.save(script.model.state_dict(), file)
    file.seek(0)
    return list(script.model.load_state_dict(torch.load(file, weights_only=True)))


def _accumulate(script):
    script.call(script.wrapped)[1].backward()


def _gradient_of_hidden(script):
    hidden, loss = script.call(script.wrapped)
    return torch.autograd.grad(loss, hidden)


def _in_another_thread(script):
    found = []
    thread = threading.Thread(target=lambda: found.append(_evaluate(script)))
    thread.start()
    thread.join()
    return found[0]


def _store_activation(script):
    stored = []
    with script.model.first.register_forward_hook(
        lambda module, args, output: stored.append(output.detach())
    ):
        _evaluate(script)
    return stored


def _evaluate_a_copy(script):
    with torch.no_grad():
        return script.call(copy.deepcopy(script.model))


# What the script does before a step. The first six are also right under a stock wrapper.
EVENTS = [
    lambda script: None,
    _evaluate,
    _save_and_load,
    _accumulate,
    lambda script: (inspect.getfullargspec(script.model.forward).args, type(script.model).__name__),
    lambda script: script.model.settings.update(scale=random.random()),
    _gradient_of_hidden,
    _in_another_thread,
    _store_activation,
    _evaluate_a_copy,
]


class Script:
    """`wrapper` is None, "DataParallel" or "DDP". Only what is right under it is chosen."""

    def __init__(self, seed, wrapper=None, rank=0):
        chance, is_free = random.Random(seed), wrapper is None
        self.seed, self.rank = seed, rank
        layers = chance.choices(STATELESS + STATEFUL * is_free, k=chance.randint(1, 4))
        self.pack, unpack = chance.choice(INPUTS if is_free else INPUTS[:2])
        pack, self.unpack = chance.choice(OUTPUTS if is_free else OUTPUTS[:2])
        self.build = model_class(layers, unpack, pack)
        self.steps = [
            (chance.choice([1, 2, 4, 5, 6]), chance.choice(EVENTS if is_free else EVENTS[:6]))
            for _ in range(4)
        ]

    def call(self, model):
        return self.unpack(model(self.pack(self.x), self.step))

    def run(self, wrap, device):
        torch.manual_seed(self.seed)
        random.seed(self.seed)
        np.random.seed(self.seed)
        self.model = model = self.build().to(device)
        self.build.class_calls, self.wrapped, seen = 0, wrap(model), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for self.step, (rows, event) in enumerate(self.steps):  # noqa: B020
            self.x = (torch.randn(rows, WIDTH) + self.rank).to(device)
            optimizer.zero_grad()
            seen.append(event(self))
            hidden, loss = self.call(self.wrapped)
            loss.backward()
            optimizer.step()
            seen.append((hidden, loss))
        state = model.calls, self.build.class_calls, model.log, sorted(model.counts.items()), model.last
        draws = random.random(), np.random.rand(), torch.rand(1), model.generator.random()
        leaves = tree_leaves((seen, model.state_dict(), state, model.visits.tolist(), draws))
        return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in leaves]


def assert_same(actual, expected, seed):
    assert len(actual) == len(expected), f"seed {seed}"
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor | float):
            torch.testing.assert_close(
                ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True, msg=f"seed {seed}: {{}}".format
            )
        else:
            assert ours == theirs, f"seed {seed}"
