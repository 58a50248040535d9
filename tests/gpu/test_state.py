"""What forward writes under DataParallel is what it writes on one device."""

import copy
from collections import deque

import pytest
import torch
from torch import nn

import ddpfix

from .parity import Net, assert_same, batch, plain_loss, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")
STEP = 0


class Stateful(Net):
    def __init__(self, write):
        super().__init__()
        self.write, self.value, self.log, self.table = write, 0, [], {}
        self.recent, self.names = deque(maxlen=2), set()
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.write(self, x, self.first(x))
        return super().forward(x)


def _set(name, value):
    return lambda net, x, hidden: setattr(net, name, value(net, x, hidden))


def _clamp(net, x, hidden):
    with torch.no_grad():
        net.second.weight.clamp_(-0.2, 0.2)


WRITES = {
    "calls": _set("value", lambda net, x, hidden: net.value + 1),
    "samples": _set("value", lambda net, x, hidden: net.value + len(x)),
    "peak": _set("value", lambda net, x, hidden: max(net.value, x.max().item())),
    "mean": _set("value", lambda net, x, hidden: hidden.abs().mean()),
    "sum": _set("value", lambda net, x, hidden: hidden.abs().sum()),
    "activations": _set("value", lambda net, x, hidden: {"hidden": hidden}),
    "rebound buffer": _set("total", lambda net, x, hidden: 0.9 * net.total + 0.1 * x.mean(0)),
    "buffer in place": lambda net, x, hidden: net.total.mul_(0.9).add_(x.mean(0)),
    "buffer through data": lambda net, x, hidden: net.total.data.add_(x.sum(0)),
    "buffer counter": lambda net, x, hidden: net.steps.add_(1),
    "weight through data": lambda net, x, hidden: net.second.weight.data.mul_(0.9),
    "weight's data assigned": lambda net, x, hidden: setattr(
        net.second.bias, "data", net.second.bias.data / 2
    ),
    "weight clamped": _clamp,
    "log of losses": lambda net, x, hidden: net.log.append(hidden.mean().item()),
    "log of tensors": lambda net, x, hidden: net.log.append(hidden.detach()),
    "log of samples": lambda net, x, hidden: net.log.extend(x[:, 0].tolist()),
    "bounded log": lambda net, x, hidden: net.recent.append(hidden.detach().mean()),
    "table by step": lambda net, x, hidden: net.table.update({len(net.table): hidden.detach()}),
    "table by module": lambda net, x, hidden: net.table.update({net.first: hidden.detach()}),
    "set": lambda net, x, hidden: net.names.update(round(each, 1) for each in x[:, 0].tolist()),
}


def _loss_and_state(model, index):
    loss = model(batch(index, 5 + index % 2, 8)).square().mean()
    if isinstance(model.value, torch.Tensor):
        loss = loss + 0.1 * model.value
    logs = list(model.log), list(model.recent), list(model.table.values()), sorted(model.names)
    return loss, model.value, logs, model.first in model.table


@pytest.mark.parametrize("name", WRITES)
def test_write_is_kept(name):
    assert "lost-state" in split_right(lambda: Stateful(WRITES[name]), _loss_and_state, steps=5).findings


@pytest.mark.parametrize("name", WRITES)
def test_write_is_kept_under_the_scripts_own_data_parallel(name):
    def loss(model, index):
        inner = getattr(model, "module", model)
        return model(batch(index)).square().mean(), inner.value, list(inner.log), list(inner.table.values())

    run = train(
        lambda: Stateful(WRITES[name]), loss, lambda model: nn.DataParallel(ddpfix.prepare(model)), steps=5
    )
    assert_same(run, train(lambda: Stateful(WRITES[name]), loss, steps=5))


def test_global_and_nonlocal_counters():
    def build():
        global STEP
        STEP = calls = 0

        class Model(Net):
            def forward(self, x):
                global STEP
                nonlocal calls
                STEP, calls = STEP + 1, calls + 2
                return super().forward(x) * STEP / (calls + 1)

        return Model()

    split_right(build, lambda model, index: (plain_loss(model, index), STEP))


def test_hook_results_in_the_scripts_own_dict():
    def loss(model, index):
        features = {}
        handle = model.first.register_forward_hook(lambda module, args, out: features.update(first=out))
        result = plain_loss(model, index) + features["first"].abs().mean()
        handle.remove()
        return result, features

    split_right(Net, loss)


def test_write_on_a_late_branch():
    def write(net, x, hidden):
        net.value += 1
        if net.value == 12:
            net.total += x.sum(0)

    split_right(lambda: Stateful(write), steps=13)


@pytest.mark.parametrize("flag", ["attribute", "buffer", "buffer on the CPU", "hook"])
def test_layer_initialised_from_the_first_batch_sees_all_of_it(flag):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.scale, self.is_ready = nn.Parameter(torch.ones(8)), flag == "hook"
            if flag.startswith("buffer"):
                del self.is_ready
                self.register_buffer("is_ready", torch.tensor(False))
            if flag == "hook":
                self.handle = self.first.register_forward_pre_hook(self.initialise_once)

        def initialise_once(self, module, args):
            self.scale.data.copy_(1 / args[0].std(0))
            self.handle.remove()

        def forward(self, x):
            if not self.is_ready:
                self.scale.data.copy_(1 / x.std(0))
                self.is_ready = (
                    torch.tensor(True) if "CPU" in flag else ~self.is_ready if flag == "buffer" else True
                )
            return super().forward(x) * self.scale

    split_right(Model)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LazyLinear(8),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    ],
)
def test_layers_of_torchs_that_write(layer):
    split_right(lambda: nn.Sequential(nn.Linear(8, 8), layer()))


def test_queue_of_keys_runs_whole():
    def write(net, x, hidden):
        net.total.copy_(torch.cat([x[:, 0], net.total])[:8])

    assert "total" in whole_with_warning(lambda: Stateful(write))


def test_hidden_state_carried_between_calls():
    class Model(Net):
        previous = None

        def forward(self, x):
            x = x if self.previous is None else x + self.previous[: len(x)]
            self.previous = x.detach()
            return super().forward(x)

    whole_with_warning(Model)


def test_gradient_saved_by_a_hook_is_the_whole_batchs():
    class Model(Net):
        def forward(self, x):
            hidden = self.first(x)
            hidden.register_hook(lambda gradient: setattr(self, "saved", gradient))
            return self.second(hidden)

    def loss(model, index):
        plain_loss(model, index).backward()
        return plain_loss(model, index), model.saved

    whole_with_warning(Model, loss)


def test_batch_statistics_are_the_first_chunks_and_the_report_says_so():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).cuda()
    alone = copy.deepcopy(model)
    alone(batch(0)[:3])
    ddpfix.prepare(model, device_ids=[0, 1])(batch(0))
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert ddpfix.report(model).findings == ()
    assert "Batch statistics rightly differ" in str(ddpfix.report(model))


def test_trial_leaves_the_random_state_alone():
    def outputs(**options):
        torch.manual_seed(0)
        model = ddpfix.prepare(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), **options)
        return model(batch(0)), torch.rand(1), torch.rand(1, device="cuda:1")

    torch.testing.assert_close(outputs(), outputs(skip="trial-split"))


def test_writes_to_arguments_reach_the_caller_once():
    class Model(Net):
        def forward(self, inputs):
            inputs["x"] += 1
            inputs["hidden"] = self.first(inputs["x"]) * inputs.pop("scale")
            return inputs

    def loss(model, index):
        x = batch(index)
        inputs = {"x": x, "scale": 2.0}
        assert model(inputs) is inputs
        return inputs["hidden"].square().mean(), x, list(inputs)

    split_right(Model, loss)
