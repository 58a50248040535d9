"""Other shapes of a tensor that stays behind."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import ddpfix

from ..ranks import run_ranks
from .parity import Net, assert_same, batch, plain_loss, split_right, train


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = torch.linspace(1, 2, 8)
        return x * ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def _filled_by_index(net, x):
    out = torch.zeros(len(x), 8)
    out[:, torch.arange(8, device=x.device)] = x
    return net.second(out)


def _written_through_a_view(net, x):
    out = torch.zeros(len(x), 8)
    out[:, :4].add_(x[:, :4])
    return net.second(out)


def _recomputed(net, x, reentrant):
    return checkpoint(lambda x: net.second(x * torch.arange(8.0)).tanh(), x, use_reentrant=reentrant)


FORWARDS = {
    "cat": lambda net, x: net.second(torch.cat([x[:, :4], torch.ones(len(x), 4)], 1)),
    "where": lambda net, x: net.second(torch.where(torch.arange(8) > 3, x, torch.zeros(8))),
    "masked_fill": lambda net, x: net.second(x.masked_fill(torch.eye(8)[0].bool(), 0.0)),
    "table": lambda net, x: net.second(x + torch.eye(8)[(x[:, 0] > 0).long()]),
    "keyword": lambda net, x: functional.linear(x, net.second.weight, bias=torch.ones(8)),
    "einsum": lambda net, x: net.second(torch.einsum("bi,ij->bj", x, torch.eye(8).flip(0))),
    "legacy constructor": lambda net, x: net.second(x + torch.FloatTensor(8).fill_(1)),
    "numpy": lambda net, x: net.second(x * torch.from_numpy(np.sign(x.detach().numpy()))),
    "stacked scalars": lambda net, x: (
        net.second(x) * torch.stack([net.first.bias[0], torch.tensor(1.0)]).sum()
    ),
    "filled by index": _filled_by_index,
    "written through a view": _written_through_a_view,
    "custom function": lambda net, x: net.second(Scaled.apply(x)),
    "reentrant checkpoint": lambda net, x: _recomputed(net, x, True),
    "checkpoint": lambda net, x: _recomputed(net, x, False),
}


def _model(name):
    class Model(Net):
        def forward(self, x):
            return FORWARDS[name](self, self.first(x))

    return Model


def _cpu_loss(model, index):
    return model(batch(index).cpu()).square().mean()


@pytest.mark.parametrize("strategy", ["auto", "none"])
@pytest.mark.parametrize("name", FORWARDS)
def test_code_written_for_the_cpu(name, strategy, two_gpus):
    with pytest.raises((RuntimeError, TypeError)):
        train(_model(name))
    run = train(_model(name), wrap=lambda model: ddpfix.prepare(model, strategy=strategy))
    assert_same(run, train(_model(name), _cpu_loss, device="cpu"))
    assert (run.findings, run.warnings) == ({"stray-tensor"}, [])


def test_code_written_for_the_cpu_on_two_ranks():
    def on_rank(rank):
        for name in FORWARDS:
            run = train(_model(name), wrap=ddpfix.prepare, steps=2)
            assert_same(run, train(_model(name), _cpu_loss, device="cpu", steps=2))
        return str(next(run.model.parameters()).device)

    assert run_ranks(on_rank, on_gpus=True) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    "send",
    [
        lambda x: x.cuda(0),
        lambda x: x.to(0),
        lambda x: x.to(device=torch.device("cuda", 0), dtype=torch.float32),
        lambda x: x + torch.ones(8).cuda(device=0),
    ],
)
def test_hard_coded_first_gpu(send, two_gpus):
    class Model(Net):
        def forward(self, x):
            return self.second(send(self.first(x)))

    assert split_right(Model).findings == {"stray-tensor"}


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_in_place_write_reaches_the_tensor_that_the_user_holds(device, two_gpus):
    totals = torch.zeros(8, device=device)

    class Model(Net):
        def forward(self, x):
            totals.add_(x.sum(0))
            return super().forward(x)

    assert train(Model, wrap=ddpfix.prepare).warnings == []
    torch.testing.assert_close(totals.cpu(), sum(batch(index).sum(0) for index in range(3)).cpu())


class CountedCopies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += func is torch.Tensor.to and result.shape == (8, 9) and result.device != args[0].device
        return result


@pytest.mark.parametrize(("device", "strategy"), [("cpu", "none"), ("cuda:0", "dp")])
def test_constant_is_copied_again_only_when_it_changes(device, strategy, two_gpus):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(8, 9, device=device)

        def forward(self, x):
            return super().forward(x) @ self.table[:, :8]

    model = ddpfix.prepare(Model().cuda(), strategy=strategy)
    before = model(batch(0))
    with CountedCopies() as copies:
        model(batch(0))
        assert copies.count == 0
        model.table.data.mul_(2)  # this advances no version
        torch.testing.assert_close(model(batch(0)), 2 * before)
        model(batch(0))
    assert copies.count == 1


def test_unregistered_teacher_follows_its_updates_and_stays_unregistered(two_gpus):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.hidden = {"teacher": nn.GRU(8, 8, batch_first=True).cuda().requires_grad_(False)}

        def forward(self, x):
            return super().forward(x) - self.hidden["teacher"](x[:, None])[0][:, 0]

    def loss(model, index):
        for weight in model.hidden["teacher"].parameters():
            weight.data.mul_(0.5)
        return plain_loss(model, index)

    run = split_right(Model, loss)
    assert run.findings == {"unregistered-module"}
    assert run.model.state_dict().keys() == Net().state_dict().keys()


def test_trained_unregistered_module_warns_under_ddp():
    from ..ranks import launch, succeeded

    def on_rank(rank):
        model, extra = Net(), nn.Linear(8, 8)
        model.second.register_forward_hook(lambda module, args, output: extra(output))
        ddpfix.prepare(model)(torch.randn(2, 8)).sum().backward()

    for outcome in succeeded(launch(on_rank)):
        assert ["not exchanged" in each for each in outcome.warnings if "unregistered-module" in each] == [
            True
        ]


def test_healthy_model_runs_under_no_mode_after_its_first_call(two_gpus):
    depths = []

    class Model(Net):
        def forward(self, x):
            depths.append((len(torch.overrides._get_current_function_mode_stack()), x.device.index))
            return super().forward(x + torch.ones(8, device=x.device))

    Model().cuda()(batch(0))
    for strategy in ("auto", "none"):
        bare, model = depths[0][0], ddpfix.prepare(Model().cuda(), strategy=strategy)
        model(batch(0))
        del depths[1:]
        model(batch(1))
        assert {depth for depth, _ in depths[1:]} == {bare}


@pytest.mark.parametrize("strategy", ["auto", "none"])
def test_healthy_part_of_a_faulty_model_runs_under_no_mode(strategy, two_gpus):
    depths = []

    class Part(Net):
        def forward(self, x):
            depths.append((len(torch.overrides._get_current_function_mode_stack()), x.device.index))
            return super().forward(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([Part()])

        def forward(self, x):
            return (self.parts[0](x + torch.ones(8)) * torch.arange(8)).mean()

    Part().cuda()(batch(0))
    model = ddpfix.prepare(Model().cuda(), strategy=strategy)
    first = model(batch(0))
    del depths[1:]
    torch.testing.assert_close(model(batch(0)), first)
    assert {depth for depth, _ in depths[1:]} == {depths[0][0]}


def test_own_methods_are_guarded_too(two_gpus):
    class Model(Net):
        def _decode(self, z):
            return self.second(z + torch.ones(8))

        def decode(self, z):
            return self._decode(z)

        def sample(self, count):
            return self._decode(torch.zeros(count, 8))

    model = ddpfix.prepare(Model().cuda())
    torch.testing.assert_close(model.sample(2), model.decode(torch.zeros(2, 8).cuda()))
