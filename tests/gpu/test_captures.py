"""Other shapes of a replica that reaches the original, and of parameter probes."""

import functools
import gc
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpfix

from .parity import Net, batch, plain_loss, split_right, train

pytestmark = pytest.mark.usefixtures("two_gpus")
LAYER = None


@dataclass
class Box:
    layer: nn.Module


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


class Callable:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


def _through_global(x):
    return LAYER(x)


def _global_helper(net):
    global LAYER
    LAYER = net.second
    return _through_global


def _keyword_default(net):
    def apply(x, *, layer=net.second):
        return layer(x)

    return apply


def _opened(holder, opener):
    return functools.partial(lambda held, x: opener(held)(x), holder)


ROUTES = {
    "global in a helper": _global_helper,
    "keyword default": _keyword_default,
    "child's forward": lambda net: net.second.forward,
    "child's __call__": lambda net: net.second.__call__,
    "weight's method": lambda net: _opened(net.second.weight.matmul, lambda times: lambda x: times(x.T).T),
    "callable object": lambda net: Callable(net.second),
    "weak reference": lambda net: _opened(weakref.ref(net.second), lambda reference: reference()),
    "weak proxy": lambda net: _opened(weakref.proxy(net), lambda proxy: proxy.second),
    "dataclass": lambda net: _opened(Box(net.second), lambda box: box.layer),
    "slots": lambda net: _opened(Slotted(net.second), lambda box: box.layer),
    "namespace": lambda net: _opened(types.SimpleNamespace(layer=net.second), lambda box: box.layer),
    "named tuple": lambda net: _opened(namedtuple("Pair", "layer")(net.second), lambda box: box.layer),
    "ordered dict": lambda net: _opened(OrderedDict(a=[(net.second,)]), lambda box: box["a"][0][0]),
    "default dict": lambda net: _opened(defaultdict(list, a=net.second), lambda box: box["a"]),
    "dict key": lambda net: _opened({net.second: 1}, lambda box: next(iter(box))),
    "set": lambda net: _opened({net.second}, lambda box: next(iter(box))),
    "deque": lambda net: _opened(deque([net.second]), lambda box: box[0]),
    "decorated": lambda net: torch.enable_grad()(lambda x: net.second(x)),
}


class Routed(Net):
    def __init__(self, route):
        super().__init__()
        self.route = route(self)

    def forward(self, x):
        return self.route(self.first(x))


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_rebound_by_structure(route):
    def build():
        return Routed(ROUTES[route])

    with pytest.raises(RuntimeError, match="device"):
        train(build, wrap=nn.DataParallel)
    (finding,) = ddpfix.report(split_right(build).model).findings
    assert finding.name == "captured-submodule"
    assert "rebound" in finding.action
    assert finding.file == __file__


def test_capture_in_a_base_class_a_property_and_a_static_method():
    def build():
        one, two, three = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

        class Base(nn.Module):
            def forward(self, x):
                return one(x)

        class Model(Base):
            last = [three]

            @property
            def middle(self):
                return two

            @staticmethod
            def again(x):
                return one(x)

            def forward(self, x):
                return self.again(self.last[0](self.middle(super().forward(x))))

        model = Model()
        model.layers = nn.ModuleList([one, two, three])
        return model

    findings = ddpfix.report(split_right(build).model).findings
    assert len(findings) == 3
    assert all("rebound" in finding.action for finding in findings)


def test_route_that_inspection_cannot_follow():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.find = functools.cache(lambda: self.second)

        def forward(self, x):
            return self.find()(self.first(x))

    assert split_right(Model).findings == {"captured-submodule"}


def test_capture_added_after_the_first_call():
    def loss(model, index):
        if index == 1:
            model.first.register_forward_hook(lambda module, args, out: out + model.second.bias)
        if index == 2:
            model.second = nn.Sequential(model.second, nn.Tanh())
            model.second.bias = model.second[0].bias
        return plain_loss(model, index)

    split_right(Net, loss, steps=4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_captures_hold_in_checkpoint_recomputation(reentrant):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.block = lambda x: self.second(x).tanh()

        def forward(self, x):
            return checkpoint(lambda x: self.block(x), self.first(x), use_reentrant=reentrant)

    def two_forwards_and_two_backwards(model, index):
        loss = plain_loss(model, index) + plain_loss(model, index + 9)
        loss.backward(retain_graph=True)
        return loss

    split_right(Model, two_forwards_and_two_backwards)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_child():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.second = torch.jit.script(nn.Sequential(self.second, nn.BatchNorm1d(8).eval()))

        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    split_right(Model)


def test_replica_does_not_run_the_models_finaliser():
    closed = threading.Event()

    class Model(Net):
        def __del__(self):
            closed.set()

    model = ddpfix.prepare(Model().cuda())
    plain_loss(model, 0).backward()
    gc.collect()
    assert not closed.is_set()
    del model
    assert closed.is_set()


def test_code_without_source():
    def build():
        space = {"nn": nn, "layer": nn.Linear(8, 8)}
        source = (
            "class M(nn.Module):\n def forward(self, x): return layer(x.to(next(self.parameters()).dtype))"
        )
        exec(source, space)
        model = space["M"]()
        model.layer = space["layer"]
        return model

    assert split_right(build).findings == {"captured-submodule", "dtype-probe"}


@pytest.mark.parametrize("wrap", [ddpfix.prepare, lambda model: nn.DataParallel(ddpfix.prepare(model))])
def test_no_replica_outlives_its_backward(wrap):
    replicas = weakref.WeakSet()

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.encode = lambda x: self.first(x)

        def forward(self, x):
            replicas.add(self)
            return self.encode(x)

    model = wrap(Model().cuda())
    plain_loss(model, 0).backward()
    gc.collect()
    gc.disable()
    try:
        loss = plain_loss(model, 1)
        assert len(replicas) == 2
        loss.backward()
        assert len(replicas) == 0
        with torch.no_grad():
            plain_loss(model, 2)
        assert len(replicas) == 0
    finally:
        gc.enable()


PROBES = {
    "filtered": lambda net: next(p for p in net.parameters() if p.requires_grad).dtype,
    "own table": lambda net: net.first._parameters["weight"].dtype,
    "not recursive": lambda net: next(net.first.parameters(recurse=False)).dtype,
    "state dict": lambda net: net.state_dict()["first.weight"].dtype,
    "by name": lambda net: net.get_parameter("first.weight").dtype,
    "unbound": lambda net: next(iter(nn.Module.parameters(net))).dtype,
}


@pytest.mark.parametrize("probe", PROBES)
def test_each_spelling_of_a_probe(probe):
    class Model(Net):
        def forward(self, x):
            return super().forward(x.to(PROBES[probe](self)))

    def loss(model, index):
        with torch.no_grad():
            evaluated = model(batch(index))
        return plain_loss(model, index), evaluated

    split_right(lambda: Model().double(), loss)


def test_transformers_dtype_and_device_are_probes():
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            return self.layer(x.to(self.dtype) + torch.ones(8, device=self.device))

    found = split_right(lambda: Model().double()).findings
    # transformers 4 has a fallback of its own, so there it is no fault.
    assert ("dtype-probe" in found) == (int(transformers.__version__.split(".")[0]) >= 5)


def test_skipping_a_patch_leaves_its_fault():
    class Model(Net):
        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    with pytest.raises(StopIteration):
        ddpfix.prepare(Model().cuda(), skip=["dtype-probe"])(batch(0))
