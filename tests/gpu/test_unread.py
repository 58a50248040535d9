"""What a model holds and forward does not name is left out of a call, until forward turns out to need it."""

import copy
import threading
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ddpfix
from ddpfix.inspection.graph import ModelGraph
from ddpfix.replicas import rebinding

from .parity import Net, assert_same, batch, plain_loss, split_right, train

pytestmark = pytest.mark.usefixtures("two_gpus")
MANY = 40  # smaller containers are never withheld


@dataclass
class Record:
    score: torch.Tensor


class Settings:
    def __init__(self):
        self.scale, self.history = 2.0, [0.0] * MANY


class Holding(Net):
    """From its third call, forward calls `use`, which is an argument and so is not inspected."""

    def __init__(self, size=MANY):
        super().__init__()
        self.records = [{"score": torch.full((8,), index + 1.0).cuda()} for index in range(size)]
        self.by_name = {str(index): Record(torch.ones(8).cuda()) for index in range(size)}
        self.settings, self.history, self.first.history, self.calls = (
            Settings(),
            [0.0] * size,
            [0.0] * size,
            0,
        )

    def forward(self, x, use=None):
        self.calls += 1
        hidden = super().forward(x) * self.settings.scale
        extra = use(self, hidden) if use and self.calls >= 3 else None
        return hidden if extra is None else hidden * extra


@pytest.fixture
def graphs(monkeypatch):
    """Each inspection of a model adds to it."""
    made, walk = [], ModelGraph._walk
    monkeypatch.setattr(ModelGraph, "_walk", lambda graph: made.append(graph) or walk(graph))
    return made


def test_unread_attributes_are_neither_inspected_again_nor_copied(graphs, monkeypatch):
    copies, shallow_copy = [], rebinding._shallow_copy
    monkeypatch.setattr(rebinding, "_shallow_copy", lambda *args: copies.append(args) or shallow_copy(*args))
    model = ddpfix.prepare(Holding().cuda())
    for index in range(4):
        del graphs[:], copies[:]
        loss = plain_loss(model, index).detach()
        for history in (model.history, model.first.history, model.settings.history):
            history.append({"loss": loss})
    assert graphs == []
    assert [original for original, _ in copies] == [model.settings] * 2


def _swallowing(net, hidden):
    try:
        return net.records[1]["score"]
    except BaseException:
        return None


def _appending_to_every_list(net, hidden):
    for value in vars(net.first).values():
        if isinstance(value, list):
            value.append(hidden.detach().mean())


USES = {
    "read": lambda net, hidden: net.by_name["1"].score * net.records[2]["score"],
    "append": lambda net, hidden: net.history.append(hidden.mean().item()),
    "write inside": lambda net, hidden: net.records[0]["score"].add_(hidden.detach().sum(0)).sum() * 0 + 1,
    "assign": lambda net, hidden: setattr(net, "history", [hidden.detach().mean()]),
    "on a helper": lambda net, hidden: net.settings.history.append(hidden.detach().mean()),
    "through a deep copy": lambda net, hidden: 2 + len(copy.deepcopy(net.settings).history),
    "through the __dict__": lambda net, hidden: 2 + (type(net.__dict__.get("records")) is list),
    "in a loop over attributes": _appending_to_every_list,
    "with errors caught": _swallowing,
    "many": lambda net, hidden: (
        len(net.records) + len(net.by_name) + len(net.history) + len(net.first.history) + 1
    ),
}


@pytest.mark.parametrize("name", USES)
def test_late_use_by_code_that_was_not_inspected(name):
    def loss(model, index):
        result = model(batch(index), USES[name]).square().mean()
        return result, model.calls, model.records, model.history, model.first.history, model.settings.history

    split_right(lambda: Holding(100 if name == "append" else MANY), loss, steps=4)


class Logging(Net):
    def __init__(self):
        super().__init__()
        self.history = self.first.history = [{"loss": 0.0} for _ in range(MANY)]
        self.settings = SimpleNamespace(losses=deque([0.0] * MANY, maxlen=MANY))

    def forward(self, x, use=None):
        hidden = super().forward(x)
        self.history.append({"loss": hidden.mean().item()})
        self.first.history.append({"loss": hidden.sum().item()})
        self.settings.losses.append(hidden.detach().mean())
        return hidden * len(use(self)) if use else hidden


def test_history_that_forward_appends_to_is_not_inspected_again(graphs):
    def loss(model, index):
        graphs.clear()
        return (
            plain_loss(model, index),
            model.history,
            list(model.settings.losses),
            index == 2 and len(graphs),
        )

    assert "lost-state" in split_right(Logging, loss).findings


def test_history_that_forward_appends_to_is_read_late():
    def loss(model, index):
        return model(batch(index), (lambda net: net.history) if index > 1 else None).mean(), model.history

    split_right(Logging, loss, steps=4)


def test_history_that_forward_returns_is_the_models():
    class Model(Logging):
        def forward(self, x, use):
            return super().forward(x), use(self)

    def loss(model, index):
        hidden, history = model(batch(index), lambda net: net.history)
        return hidden.mean(), history is model.history

    split_right(Model, loss)


def test_history_that_forward_appends_to_and_reads_by_another_name():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.history, self.counted = [0.0] * MANY, []

        def forward(self, x):
            self.history.append(x.mean().item())
            return super().forward(x) * (1 + len(self.counted))

    def loss(model, index):
        model.counted = model.history if index else model.counted
        return plain_loss(model, index), model.history

    split_right(Model, loss)


class Computing(Net):
    """It initialises itself from the first batch, and later calls compute an attribute's name."""

    def __init__(self):
        super().__init__()
        self.calls, self.is_ready, self.table_1 = 0, False, [torch.full((8,), 3.0).cuda()] * MANY

    def forward(self, x):
        self.calls += 1
        if not self.is_ready:
            self.is_ready = True
            self.first.bias.data.copy_(x.std(0))
            return super().forward(x)
        return super().forward(x) * getattr(self, f"table_{self.is_ready:d}")[0]


def test_use_in_the_trial_after_a_whole_call_does_not_repeat_that_call():
    split_right(Computing, lambda model, index: (plain_loss(model, index), model.calls))


def test_use_under_the_scripts_own_data_parallel():
    def loss(model, index):
        return model(batch(index), USES["append"]).square().mean(), getattr(model, "module", model).history

    run = train(Holding, loss, lambda model: nn.DataParallel(ddpfix.prepare(model)), steps=4)
    assert_same(run, train(Holding, loss, steps=4))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, net):
        ctx.net = net
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.net.records[1]["score"], None


def test_first_use_in_backward():
    class Model(Holding):
        def forward(self, x):
            return Scaled.apply(self.first(x), self)

    split_right(Model)
    split_right(Model, skip=("trial-split",))


def test_attributes_that_forward_finds_through_dir():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.extra_scales = [2.0] * MANY

        def forward(self, x):
            names = [name for name in dir(self) if name.startswith("extra_")]
            return super().forward(x) * sum(type(getattr(self, name)) is list for name in names)

    split_right(Model)


def test_a_lock_that_forward_takes_by_hand_is_released():
    lock = threading.Lock()

    class Model(Holding):
        def forward(self, x):
            assert lock.acquire(timeout=2)
            scale = len(getattr(self, "RECORDS".lower()))
            lock.release()
            return self.first(x) * scale

    split_right(Model)


def test_a_copy_of_a_helper_leaves_forward_with_its_data():
    class Model(Holding):
        def __init__(self):
            super().__init__()
            self.settings.history = (0.0,) * MANY

        def forward(self, x):
            state = copy.copy(self.settings)
            state.hidden = self.first(x)
            return state

    def loss(model, index):
        state = model(batch(index))
        return state.hidden.mean(), type(state.history) is tuple

    split_right(Model, loss)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, net):
        ctx.net = net
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.net.blocks[0].weight.detach(), None


def test_a_list_of_modules_that_only_backward_uses():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.blocks = [self.first] * MANY

        def forward(self, x):
            return Recomputed.apply(self.first(x), self)

    split_right(Model, skip=("trial-split",))


class Logged(Scaled):
    @staticmethod
    def backward(ctx, gradient):
        ctx.net.history.append(len(gradient))
        return gradient, None


def test_a_trials_backward_writes_nothing_to_the_model():
    class Model(Holding):
        def forward(self, x):
            return Logged.apply(self.first(x), self)

    model = ddpfix.prepare(Model().cuda())
    model(batch(0))
    assert model.history == [0.0] * MANY
