"""The script's other threads are left alone, and a trial leaves nothing behind."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ddpfix
from ddpfix.replicas import shared_state

from .parity import Net, assert_same, batch, model_of, plain_loss, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")
DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(2).sum().item(),
}


def during_each_forward(work):
    """A global forward hook that has another thread do `work`, and waits for it."""

    def hook(module, args, output):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    return torch.nn.modules.module.register_module_forward_hook(hook)


def with_attributes(forward, **makers):
    def build():
        model = model_of(forward)()
        vars(model).update({name: make() for name, make in makers.items()})
        return model

    return build


@pytest.mark.parametrize("source", DRAWS)
@pytest.mark.parametrize("forward_draws", [False, True])
def test_a_sampling_thread_never_gets_the_same_numbers_again(source, forward_draws):
    draw, drawn = DRAWS[source], []
    model = model_of(lambda net, x: net.first(x) * (draw() if forward_draws else 1))
    with during_each_forward(lambda: drawn.append(draw())):
        run = train(model, wrap=ddpfix.prepare)
    assert len(set(drawn)) == len(drawn) > 0
    assert (run.warnings, run.gpus >= {0, 1}) == ([], True)


def test_a_sampling_thread_does_not_excuse_a_mismatch():
    with during_each_forward(random.random):
        whole_with_warning(model_of(lambda net, x: net.first(x).cumsum(0)))


@pytest.mark.parametrize("length", [3, 500])
@pytest.mark.parametrize("is_trimmed", [False, True])
def test_what_a_thread_appends_to_a_list_stays(length, is_trimmed):
    def forward(net, x):
        if is_trimmed:
            net.queue.pop(0)
        return net.first(x) * bool(net.queue)

    model, added = ddpfix.prepare(with_attributes(forward, queue=lambda: ["old"] * length)().cuda()), []

    def append():
        added.append(str(len(added)))
        model.queue.append(added[-1])

    with during_each_forward(append):
        model(batch(0))
    assert model.queue == ["old"] * (length - is_trimmed) + added


def test_what_a_thread_writes_to_an_array_or_a_counter_stays():
    def forward(net, x):
        net.calls += 1
        return net.first(x) * float(net.table[0])

    model, runs = ddpfix.prepare(with_attributes(forward, table=lambda: np.ones(2), calls=int)().cuda()), []

    def write():
        runs.append(model)
        model.table[1] += 1
        model.calls += 100

    with during_each_forward(write):
        model(batch(0))
    assert (model.table[1], model.calls) == (1 + len(runs), 1 + 100 * len(runs))


def test_threads_that_share_a_model_lose_no_updates():
    def forward(net, x):
        with net.lock:
            net.total = net.total + x.sum(0)
        return net.first(x)

    def serve():
        with torch.no_grad():
            for _ in range(5):
                model(torch.ones(4, 8).cuda())

    model = ddpfix.prepare(with_attributes(forward, lock=threading.Lock, total=torch.zeros(8).cuda)().cuda())
    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert model.total.tolist() == [60] * 8


def test_a_forward_that_calls_the_model_from_a_thread_of_its_own():
    def forward(net, x):
        if x.dim() == 1:
            return net.first(x[0].expand(8))
        with ThreadPoolExecutor() as pool:
            return pool.submit(net, x[0, :1]).result(timeout=20)

    assert ddpfix.prepare(model_of(forward)().cuda())(batch(0, 1, 8)).shape == (8,)


def test_a_caller_that_holds_a_lock_which_forward_takes():
    def forward(net, x):
        assert net.lock.acquire(timeout=10)
        net.lock.release()
        return net.first(x)

    def loss(model, index):
        with model.lock if index else contextlib.nullcontext():
            return plain_loss(model, index)

    assert "`lock`" in whole_with_warning(with_attributes(forward, lock=threading.RLock), loss)


def _through_an_alias(net, x):
    visits = net.visits
    visits[: len(x)] += 1
    return net.first(x)


@pytest.mark.parametrize("max_copied_bytes", [0, 2**20])
def test_an_array_that_forward_updates_is_updated_once(max_copied_bytes, monkeypatch):
    monkeypatch.setattr(shared_state, "_MAX_COPIED_BYTES", max_copied_bytes)
    build = with_attributes(_through_an_alias, visits=lambda: np.zeros(8))
    whole_with_warning(build, lambda model, index: (plain_loss(model, index), model.visits.tolist()))


def test_a_long_list_that_forward_changes_through_an_alias():
    def forward(net, x):
        add = net.history.append
        add(len(x))
        return net.first(x)

    build = with_attributes(forward, history=lambda: [0] * 200_000)
    whole_with_warning(
        build, lambda model, index: (plain_loss(model, index), model.history[199_999:]), steps=2
    )


def test_an_array_that_forward_only_reads_is_no_obstacle():
    split_right(
        with_attributes(
            lambda net, x: net.first(x + torch.from_numpy(net.shift).to(x)), shift=lambda: np.ones(8)
        )
    )


def _advance(net):
    type(net).calls += 1


CLASS_WRITES = {
    "counter": _advance,
    "by name": lambda net: setattr(net.__class__, "calls", net.calls + 1),
    "new attribute": lambda net: setattr(type(net), "extra", getattr(net, "extra", 0) + 1),
    "list": lambda net: type(net).seen.append(torch.ones(1)),
}


@pytest.mark.parametrize("name", CLASS_WRITES)
def test_a_write_to_a_class_is_made_once_for_each_call(name):
    write = CLASS_WRITES[name]

    def build():
        class Model(Net):
            calls, seen = 0, []

            def forward(self, x):
                write(self)
                return super().forward(x)

        return Model()

    def loss(model, index):
        return plain_loss(model, index), model.calls, getattr(model, "extra", 0), len(model.seen)

    assert_same(train(build, loss, ddpfix.prepare), train(build, loss))
