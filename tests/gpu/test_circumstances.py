"""Neither the result nor the GPUs in use depend on folders, on names, or on who else is on the stack."""

import importlib
import sys
import textwrap

import pytest
import torch
from torch import nn

import ddpfix

from .parity import Net, assert_same, batch, model_of, plain_loss, split_right, train

pytestmark = pytest.mark.usefixtures("two_gpus")
SOURCES = {
    "global": ("CALLS = 0", "global CALLS; CALLS += 1; return self.layer(x) * CALLS"),
    "class": ("", "Model.calls += 1; return self.layer(x) * Model.calls"),
    "list": ("SEEN = []", "SEEN.append(x.mean().item()); return self.layer(x) * len(SEEN)"),
    "stray": ("SHIFT = torch.ones(8)", "return self.layer(x) + SHIFT.to(x.device)"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_installing_the_models_package_changes_nothing(name, tmp_path, monkeypatch):
    def build():
        sys.modules.pop(package, None)
        return importlib.import_module(package).Model()

    package, outcomes = f"installed_{name}", []
    source = """
        import torch
        {}
        class Model(torch.nn.Module):
            calls = 0
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 8)
            def forward(self, x):
                {}
    """
    for folder in (tmp_path / "project", tmp_path / "site-packages"):
        folder.mkdir()
        (folder / f"{package}.py").write_text(textwrap.dedent(source).format(*SOURCES[name]))
        monkeypatch.syspath_prepend(folder)
        run = train(build, wrap=ddpfix.prepare)
        assert_same(run, train(build))
        outcomes.append((run.gpus, run.findings))
    assert outcomes[0] == outcomes[1]


def _with_hidden(net, x):
    first = net.first(x)
    second = net.second(first.tanh()) + first
    return second.square().mean(), second, first


def test_a_script_that_names_grad_and_hooks_its_weights_is_split():
    def loss(model, index):
        with model.first.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1)):
            model(batch(index))[0].backward()
        grad = model.first.weight.grad
        return model(batch(index))[0], grad.norm()

    split_right(model_of(_with_hidden), loss)


def _retains(loss, second, first):
    first.retain_grad()
    second.retain_grad()
    loss.backward(retain_graph=True)
    return loss, first.grad, second.grad


def _hooks(loss, second, first):
    first.register_hook(lambda gradient: gradient / gradient.norm())
    second.register_hook(lambda gradient: gradient.flip(0))
    return loss + second.sum()


def _penalises(loss, second, first):
    return loss + sum(
        each.square().sum() for each in torch.autograd.grad(loss, [first, second], create_graph=True)
    )


def _changes_in_place(loss, second, first):
    loss /= 2
    return loss


@pytest.mark.parametrize("use", [_retains, _hooks, _penalises, _changes_in_place])
def test_the_gradient_of_a_returned_tensor_is_the_one_device_gradient(use):
    split_right(model_of(_with_hidden), lambda model, index: use(*model(batch(index, 5, 8))))


def test_the_gradient_of_an_activation_that_a_hook_stored():
    def loss(model, index):
        stored = {}
        with model.first.register_forward_hook(lambda module, args, output: stored.update(hidden=output)):
            score = plain_loss(model, index)
        return score, torch.autograd.grad(score, stored["hidden"], retain_graph=True)

    split_right(Net, loss)


def test_a_helper_of_accelerate_on_the_stack_leaves_the_call_split():
    utils = pytest.importorskip("accelerate.utils")
    utils.find_executable_batch_size(lambda size: split_right(Net), starting_batch_size=6)()


class Trains(Net):
    def loss(self, x):
        return self.first(x).square().mean()


IDLE = {
    "fewer samples": (Net, lambda model, index: model(batch(index, 1, 8)).sum()),
    "no tensor": (
        model_of(lambda net, size: net.first(net.second.weight[:size])),
        lambda model, _: model(4).sum(),
    ),
    "loss() does not call forward": (Trains, lambda model, index: model.loss(batch(index))),
    "children": (Net, lambda model, index: model.first(batch(index)).sum()),
    "chose one device": (Net, lambda model, index: nn.DataParallel(model, [0])(batch(index)).sum()),
}


@pytest.mark.parametrize("cause", IDLE)
def test_idle_gpus_are_named_once_and_not_claimed(cause):
    run = train(*IDLE[cause], lambda model: ddpfix.prepare(model, strict=True), steps=20)
    assert [cause in each and "idle-gpus" in each for each in run.warnings] == [True]
    assert " on one " in str(ddpfix.report(run.model)).splitlines()[0]
    assert (
        train(*IDLE[cause], lambda model: ddpfix.prepare(model, skip=("idle-gpus",)), steps=20).warnings == []
    )


def test_a_few_small_batches_are_no_reason_to_warn():
    split_right(Net, lambda model, index: model(batch(index, 1 if index % 3 == 2 else 6, 8)).mean(), steps=30)


def test_evaluation_does_not_hide_training_on_one_gpu():
    def loss(model, index):
        with torch.no_grad():
            model(batch(0)), model(batch(1))
        return model(batch(index, 1, 8)).mean()

    assert ["idle-gpus" in each for each in train(Net, loss, ddpfix.prepare, steps=10).warnings] == [True]


def test_a_model_that_runs_whole_gets_one_warning_and_claims_one_gpu():
    run = train(model_of(lambda net, x: net.first(x).cumsum(0)), wrap=ddpfix.prepare, steps=20)
    assert (len(run.warnings), ddpfix.report(run.model).devices) == (1, "one GPU")
