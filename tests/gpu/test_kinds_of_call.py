"""A call never takes another kind of call's plan, and new values do not start a trial on each call."""

import enum
import functools
import random

import numpy as np
import pytest
import torch

import ddpfix

from .parity import Net, assert_same, batch, model_of, train, whole_with_warning
from .work import gpus_at_work

pytestmark = pytest.mark.usefixtures("two_gpus")
Task = enum.Enum("Task", [f"task{number}" for number in range(12)])


def mixed_if(net, x, is_mixed):
    return Net.forward(net, x - x.mean(0) if is_mixed else x)


def centred(x):
    return x - x.mean(0)


# How the script says which task a call is for, and how forward tells that it is the one that mixes samples.
SELECTORS = {
    "string": (lambda task: f"task {task}", lambda given: given == "task 10"),
    "float": (lambda task: task / 12, lambda given: given == 10 / 12),
    "numpy": (lambda task: np.int64(task), lambda given: given == 10),
    "tuple": (lambda task: (0, task), lambda given: 10 in given),
    "length": (lambda task: torch.ones(7 + task), lambda given: len(given) == 17),
    "enum": (lambda task: list(Task)[task], lambda given: given.name == "task10"),
    "key": (lambda task: {f"task {task}": None}, lambda given: "task 10" in given),
    "one name to a sample": (lambda task: [f"task {task}"] * 6, lambda given: given[0] == "task 10"),
    "function": (lambda task: centred if task == 10 else abs, lambda given: given is not abs),
}


@pytest.mark.parametrize("name", SELECTORS)
def test_the_eleventh_task_is_checked_too_beside_a_step_number(name):
    select, is_mixed = SELECTORS[name]

    def loss(model, index):
        with gpus_at_work() as working:
            result = model(batch(index), select(index % 12), index).square().mean()
        is_split.append(len(working()) > 1)
        return result

    is_split = []
    whole_with_warning(model_of(lambda net, x, task, step: mixed_if(net, x, is_mixed(task))), loss, steps=36)
    assert is_split[24:36] == [task != 10 for task in range(12)]


@pytest.mark.parametrize("holder", ["argument", "attribute", "counter"])
def test_a_branch_that_a_step_number_opens_is_tried_at_once(holder):
    def forward(net, x, step):
        net.calls += holder == "counter"
        return mixed_if(net, x, max(step, net.step, net.calls - 1) >= 11)

    def loss(model, index):
        model.step, model.calls = index * (holder == "attribute"), getattr(model, "calls", 0)
        return model(batch(index), index * (holder == "argument")).square().mean()

    whole_with_warning(model_of(forward), loss, steps=14)


BRANCHES = {
    "coin": lambda net, x: random.random() < 0.3,
    "torch's coin": lambda net, x: torch.rand(1).item() < 0.3,
    "coin on the GPU": lambda net, x: torch.rand((), device=x.device) < 0.4,
    "buffer": lambda net, x: net.steps.add_(1) > 5,
    "membership": lambda net, x: 99 in x,
    "data": lambda net, x: x.amax().item() > 50,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_a_coin_or_a_tensor_opens_is_tried_at_once(name):
    def build():
        random.seed(0)
        model = model_of(lambda net, x: mixed_if(net, x, BRANCHES[name](net, x)))()
        model.register_buffer("steps", torch.tensor(0))
        return model

    def loss(model, index):
        x = batch(index)
        x[-1, 0] = 99 * (index == 5)
        return model(x).square().mean()

    whole_with_warning(build, loss, steps=7)


@pytest.mark.parametrize("holder", ["dict", "list", "class", "closure"])
def test_a_setting_is_seen_wherever_it_is_held(holder):
    def build():
        class Model(Net):
            mode = "plain"

            def forward(self, x):
                return mixed_if(self, x, "mixed" in (self.table["mode"], *self.modes, self.mode, mode))

        model = Model()
        model.table, model.modes = {"mode": "plain"}, []
        return model

    def loss(model, index):
        nonlocal mode
        now = {holder: "mixed"} if index == 2 else {}
        model.table["mode"], model.modes = now.get("dict"), [now.get("list")]
        model.__class__.mode, mode = now.get("class"), now.get("closure")
        return model(batch(index)).square().mean()

    mode = None
    whole_with_warning(build, loss)


def test_a_run_whose_results_are_dropped_leaves_the_running_statistics_alone(recwarn):
    model = model_of(lambda net, x: net.norm(mixed_if(net, x, len(x) == 8)))()
    model.norm = torch.nn.BatchNorm1d(8)
    ddpfix.prepare(model.cuda(), device_ids=[0, 1])
    for rows in (4, 8):
        model(batch(0, rows, 8))
    assert model.norm.num_batches_tracked == 2


def test_a_mixing_factor_that_starts_at_one():
    model = model_of(lambda net, x, share: net.first(share * x + (1 - share) * x.flip(0)))
    whole_with_warning(model, lambda model, index: model(batch(index), 1 / (1 + index)).square().mean())


def test_a_warm_up_that_runs_whole_does_not_keep_later_steps_whole():
    model = model_of(lambda net, x, step: mixed_if(net, x, step < 10))

    def loss(model, index):
        return model(batch(index), index).square().mean()

    run = train(model, loss, ddpfix.prepare, steps=13)
    assert_same(run, train(model, loss, steps=13))
    assert run.gpus >= {0, 1}


def test_another_function_in_an_attribute_is_another_kind():
    def loss(model, index):
        model.transform = centred if index == 2 else lambda x: x
        return model(batch(index)).square().mean()

    whole_with_warning(model_of(lambda net, x: net.first(net.transform(x))), loss)


NEW_ON_EACH_CALL = {
    "step": lambda index: index,
    "temperature": lambda index: 1 / (1 + index),
    "keys": lambda index: {f"image {index}-{row}": (32, 32) for row in range(6)},
    "names": lambda index: [f"image {index}-{row}" for row in range(6)],
    "growing list": lambda index: [torch.ones(3).cuda() for _ in range(7 + index)],
    "closure": lambda index: functools.partial(max, index),
}


@pytest.mark.parametrize("name", NEW_ON_EACH_CALL)
def test_trials_thin_out(name, capsys):
    model = ddpfix.prepare(
        model_of(lambda net, x, extra: print(end=".") or net.first(x))().cuda(), device_ids=[0, 1]
    )
    for index in range(22):
        if index == 12:
            capsys.readouterr()
        model(batch(index), NEW_ON_EACH_CALL[name](index))
    assert capsys.readouterr().out.count(".") <= 2 * 10 + 5  # a kind's 16th call is tried again
