"""`diagnose` has a finding where stock DataParallel raises or goes wrong, and none where it does not."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ddpfix

from ..conftest import gpus


class Wrapped(nn.Linear):
    def __init__(self, finish):
        super().__init__(4, 4)
        self.finish, self.settings, self.mode = finish, SimpleNamespace(task=None, calls=None), None

    def forward(self, x, labels=None):
        return self.finish(self, super().forward(x), labels)


def names(finish, *example, device="cpu"):
    example = tuple(each.to(device) for each in example or [torch.randn(4, 4)])
    return [each.name for each in ddpfix.diagnose(Wrapped(finish).to(device), example).findings]


class Cache:
    """torch joins it by zipping the replicas' caches, and giving the rows to the class."""

    def __init__(self, rows):
        self.rows = [(keys, window if window is None else window.reshape(())) for keys, window in rows]

    def __iter__(self):
        return iter(self.rows)


RESULTS = {
    "cache": (lambda y: Cache([(y, None)]), False),
    "deque": (lambda y: deque([y, y]), False),
    "cache with a scalar": (lambda y: {"y": y, "cache": Cache([(y, y.new_ones(()))])}, True),
    "shape": (lambda y: (y, y.shape[1:]), True),
    "batch in dim 1": (lambda y: (y, y.T), True),
    "tensor on the CPU": (lambda y: (y, y.detach().cpu()), True),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_that_stock_cannot_join(name):
    pack, raises = RESULTS[name]

    def finish(model, y, labels):
        return pack(y)

    with gpus(2):
        x = torch.randn(5, 4).cuda()
        try:
            nn.DataParallel(Wrapped(finish).cuda())(x)
        except (RuntimeError, TypeError, AssertionError):
            assert raises
        else:
            assert not raises
        assert names(finish, x, device="cuda") == ["joined-result"] * raises


def test_one_tensor_as_input_and_labels():
    x = torch.randn(4, 4)
    assert names(lambda model, y, labels: (y - labels).square().mean(), x, x) == []


def test_mean_over_uneven_counts_shows_although_every_loss_is_nearly_the_same():
    def finish(model, y, labels):
        return (5 + 1e-3 * (y.sigmoid() + labels.sum(1, keepdim=True)))[labels > 0].mean()

    even, uneven = torch.ones(4, 4), torch.ones(4, 4)
    uneven[0, 1:], uneven[2:] = 0, 1.1
    assert names(finish, torch.zeros(4, 4), even) == []
    assert names(finish, torch.zeros(4, 4), uneven) == ["joined-result"]


def test_summed_loss_is_a_fault_only_where_trainer_would_average_it():
    assert names(lambda model, y, labels: y.square().sum()) == []
    assert names(lambda model, y, labels: {"loss": y.square().sum()}) == ["joined-result"]


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda model: setattr(model.settings, "task", "regression"), []),
        (lambda model: setattr(model.settings, "calls", (model.settings.calls or 0) + 1), ["lost-state"]),
        (lambda model: setattr(model, "mode", "regression"), ["lost-state"]),
    ],
    ids=["shared setting", "shared count", "module's setting"],
)
def test_write_is_a_finding_unless_stock_keeps_it(write, expected):
    def finish(model, y, labels):
        write(model)
        return y

    assert names(finish) == expected
    with gpus(2):
        model = ddpfix.prepare(Wrapped(finish).cuda())
        model(torch.randn(4, 4).cuda())
        assert [each.name for each in ddpfix.report(model).findings] == expected
        assert model.settings.task or model.settings.calls or model.mode


def test_hook_that_forward_registers_is_a_finding():
    """Stock replicas share the table of hooks, so each would add one to it."""

    def finish(model, y, labels):
        if not model.child._forward_hooks:
            model.child.register_forward_hook(lambda *_: None)
        return model.child(y)

    model = Wrapped(finish)
    model.child = nn.ReLU()
    assert [each.name for each in ddpfix.diagnose(model, torch.randn(4, 4)).findings] == ["lost-state"]


def test_a_write_does_not_hide_a_loss_across_samples():
    def finish(model, y, labels):
        model.settings.task = "ranking"
        return (y @ y.T).logsumexp(1).mean()

    assert names(finish) == ["runs-whole"]


@pytest.mark.parametrize(("layer", "expected"), [(nn.ReLU, []), (nn.PReLU, ["captured-submodule"])])
def test_captured_layer_is_a_fault_only_if_it_holds_something(layer, expected):
    model = Wrapped(lambda model, y, labels: model.layers[0](y))
    model.activation = layer()
    model.layers = [model.activation]
    assert [each.name for each in ddpfix.diagnose(model, torch.randn(4, 4)).findings] == expected
