"""A prepared model is still the user's model, under every engine."""

import abc
import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import typing
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import ddpfix

from ..conftest import gpus
from ..healthy import HEALTHY
from ..ranks import run_ranks
from .parity import Net, batch, plain_loss, split_right
from .work import gpus_at_work


class Tagger(nn.Sequential):
    registry = []
    scale = 2

    def __init_subclass__(cls):
        cls.registry.append(cls)

    def forward(self, x: torch.Tensor, *, shift=0.0):
        """Tags."""
        return super().forward(x) * self.scale + shift

    def loss(self, x):
        return self(x).square().mean()


def _tagger():
    torch.manual_seed(0)
    return Tagger(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def _is_invisible(device):
    plain, model, x = (
        _tagger().to(device),
        ddpfix.prepare(_tagger().to(device)),
        torch.ones(4, 8, device=device),
    )
    model.loss(x).backward()
    assert isinstance(model, Tagger)
    assert (type(model).__name__, type(model).__module__, Tagger.registry) == ("Tagger", __name__, [])
    assert (repr(model), len(model), model.forward.__doc__) == (repr(plain), 3, "Tags.")
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert (type(model[:2]), model[0]) == (Tagger, model.module[0])
    assert not hasattr(model.module, "module")

    model.module.scale = plain.scale = 3
    seen = []
    model.register_forward_hook(lambda module, args, out: seen.append((module is model, len(out))))
    torch.testing.assert_close(model(x, shift=1.0), plain(x, shift=1.0))
    assert seen == [(True, 4)]
    assert model.double().eval() is model
    torch.testing.assert_close(model(x.double()), plain.double()(x.double()))

    plain.load_state_dict(model.state_dict())
    halved = {f"module.{name}": value / 2 for name, value in plain.state_dict().items()}
    model.load_state_dict(halved)
    torch.testing.assert_close(model[0].weight, plain[0].weight / 2)

    twin = copy.deepcopy(model)
    assert ddpfix.report(twin).model == "Tagger"
    assert twin[0].weight is not model[0].weight
    torch.testing.assert_close(twin(x.double()), model(x.double()))
    return ddpfix.report(model).engine


def _is_freed(device, build=Net):
    gc.disable()
    try:
        model = ddpfix.prepare(build().to(device))
        model(torch.ones(4, 8, device=device)).sum().backward()
        weight = weakref.ref(model.first.weight)
        del model
        return weight() is None
    finally:
        gc.enable()


def test_on_one_device():
    assert (_is_invisible("cpu"), _is_freed("cpu")) == ("none", True)


def test_under_data_parallel(two_gpus):
    assert (_is_invisible("cuda"), _is_freed("cuda")) == ("DataParallel", True)


def test_under_ddp():
    results = run_ranks(lambda rank: (_is_invisible("cpu"), _is_freed("cpu")))
    assert results == [("DistributedDataParallel", True)] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_can_be_scripted_under_a_launcher():
    assert run_ranks(lambda rank: len(torch.jit.script(ddpfix.prepare(Net()))(torch.ones(8)))) == [8, 8]


def test_model_with_a_stray_is_freed_without_the_collector(two_gpus):
    class Model(Net):
        def forward(self, x):
            return self.first(x) + torch.arange(8)

    assert _is_freed("cuda", Model)


def test_model_that_holds_itself_is_freed_by_the_collector(two_gpus):
    model = Net().cuda()
    model.encode = model.forward
    plain_loss(ddpfix.prepare(model), 0).backward()
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None


def test_saved_model_opens_without_ddpfix(tmp_path):
    model = ddpfix.prepare(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    model(torch.randn(4, 2)).sum().backward()
    torch.save({"model": model, "expected": model.eval()(torch.ones(1, 2))}, tmp_path / "model.pt")
    script = (
        "import sys, torch; sys.modules['ddpfix'] = None;"
        "saved = torch.load(sys.argv[1], weights_only=False);"
        "assert type(saved['model']) is torch.nn.Sequential;"
        "assert torch.equal(saved['model'](torch.ones(1, 2)), saved['expected'])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert b"ddpfix" not in pickle.dumps(model, protocol)


def test_model_sent_to_a_child_process_stays_prepared():
    model = Net()
    model.encode = model.forward
    sent = pickle.loads(ForkingPickler.dumps(ddpfix.prepare(model, strategy="none")))
    assert ddpfix.report(sent).model == "Net"
    torch.testing.assert_close(sent.encode(torch.ones(8)), model(torch.ones(8)))


def test_real_child_named_module_wins():
    model = Net()
    model.module = child = nn.Linear(1, 1)
    assert ddpfix.prepare(model).module is child


class Marker:
    __slots__ = ()


@pytest.mark.parametrize(
    "base", [abc.ABC, typing.Generic[typing.TypeVar("T")], Marker, type("Mixin", (), {})]
)
def test_classes_with_other_bases(base, two_gpus):
    def build():
        layer = nn.Linear(8, 8)

        class Model(base, nn.Module):
            def forward(self, x):
                return layer(x)

        model = Model()
        model.layer = layer
        return model

    split_right(build)


def test_weight_of_the_root_parametrized_after_prepare(two_gpus):
    def loss(model, index):
        if index == 1:
            nn.utils.parametrizations.weight_norm(model)
        return plain_loss(model, index)

    split_right(lambda: nn.Linear(8, 8), loss)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_can_be_compiled_scripted_traced_and_exported():
    model, x = ddpfix.prepare(Net()), torch.ones(4, 8)
    scripted = io.BytesIO()
    torch.jit.save(torch.jit.script(model), scripted)
    scripted.seek(0)
    for converted in (
        torch.compile(model, backend="eager", fullgraph=True),
        torch.jit.load(scripted),
        torch.jit.trace(model, x),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
        lambda x: torch.func.functional_call(model, dict(model.named_parameters()), x),
    ):
        torch.testing.assert_close(converted(x), model(x))


@pytest.mark.parametrize("how", ["outside", "inside", "child", "in place"])
def test_compiled_models_replicas_run_uncompiled(how, two_gpus):
    plain, model = Net().cuda(), Net().cuda()
    model.load_state_dict(plain.state_dict())
    if how == "child":
        model.first = torch.compile(model.first, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "inside":
        model = torch.compile(model, backend="eager")
    model = ddpfix.prepare(model)
    model = torch.compile(model, backend="eager") if how == "outside" else model
    with pytest.warns(UserWarning, match="uncompiled-replicas"), gpus_at_work() as working:
        torch.testing.assert_close(model(batch(0)), plain(batch(0)))
    assert len(working()) > 1


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_is_split_with_no_finding(name, two_gpus):
    model, example = HEALTHY[name]()
    with gpus_at_work() as working:
        ddpfix.prepare(model)(example.cuda())
    assert (ddpfix.report(model).findings, len(working()) > 1) == ((), True)


def test_model_on_the_cpu_follows_its_inputs_with_its_optimizer(two_gpus):
    model = Net()
    optimizer = torch.optim.Adagrad(model.parameters())
    assert not ddpfix.prepare(model).first.weight.is_cuda
    with pytest.warns(UserWarning, match="idle-gpus"):
        model(torch.ones(4, 8))
    plain_loss(model, 0).backward()
    optimizer.step()
    assert optimizer.state[model.first.weight]["sum"].is_cuda


def test_device_ids_choose_the_gpus():
    with gpus(3), gpus_at_work() as working:
        model = ddpfix.prepare(Net(), device_ids=[2, "cuda:1"])
        assert model(torch.ones(4, 8)).device == model.first.weight.device == torch.device("cuda:2")
    assert working() == {1, 2}


@pytest.mark.parametrize("is_spread_first", [True, False])
def test_model_spread_over_gpus_keeps_working(is_spread_first, two_gpus):
    class Model(Net):
        def forward(self, x):
            return self.second(self.first(x).to("cuda:1"))

    model = Model().cuda()
    with pytest.warns(UserWarning, match="spread over cuda:0, cuda:1"):
        if not is_spread_first:
            ddpfix.prepare(model)
        model.second.to("cuda:1")
        assert ddpfix.prepare(model)(batch(0)).device == torch.device("cuda:1")


def test_model_on_meta_is_prepared_once_it_has_weights(two_gpus):
    with pytest.warns(UserWarning, match="meta"):
        model = ddpfix.prepare(Net().to("meta"))
    model.load_state_dict(Net().cuda().state_dict(), assign=True)
    with gpus_at_work() as working:
        model(batch(0))
    assert len(working()) > 1


def test_parts_prepared_earlier_give_way_to_the_whole(two_gpus):
    split_right(lambda: nn.Sequential(ddpfix.prepare(Net()), nn.Tanh()))
