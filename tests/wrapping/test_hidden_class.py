"""A script cannot tell a prepared model from a plain one by its class or its methods."""

import copy
import gc
import inspect
import warnings

import cloudpickle
import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.utils._pytree import tree_flatten

import ddpfix

from ..conftest import gpus
from ..gpu.work import gpus_at_work
from ..ranks import run_ranks
from .scripts import SCRIPTS, WITHOUT_A_SPLIT, WRITING_A_CLASS, Base, Finalized, as_factor, clone, trained

ALL = SCRIPTS | WRITING_A_CLASS | WITHOUT_A_SPLIT
READS_THROUGH_METACLASS = bool(torch.__version__ >= (2, 8))  # in torch 2.4 that is a graph break


def rows(device="cpu"):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(device)


def compare(name, device, **options):
    """Runs a script without and with `prepare`. Returns ddpfix's warnings, and the GPUs of its replicas."""
    expected = ALL[name](lambda model: model.to(device), rows(device))
    with warnings.catch_warnings(record=True) as caught, gpus_at_work() as working:
        warnings.simplefilter("always")
        actual = ALL[name](lambda model: ddpfix.prepare(model.to(device), **options), rows(device))
    for ours, theirs in zip(tree_flatten(actual)[0], tree_flatten(expected)[0], strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-5, msg=lambda text: f"{name}: {text}")
        else:
            assert ours == theirs, name
    return [str(each.message) for each in caught if str(each.message).startswith("ddpfix")], working()


@pytest.mark.parametrize("name", ALL)
def test_on_the_cpu(name):
    assert compare(name, "cpu", strategy="none" if torch.cuda.is_available() else "auto")[0] == []


@pytest.mark.parametrize("name", ALL)
def test_on_one_gpu(name):
    with gpus(1):
        assert compare(name, "cuda", device_ids=[0])[0] == []


@pytest.mark.parametrize("name", ALL)
def test_on_replicas(name, two_gpus):
    messages, working = compare(name, "cuda")
    if name in WRITING_A_CLASS:
        (message,) = messages
        assert "runs-whole" in message
    else:
        assert messages == []
        assert len(working) > 1 or name in WITHOUT_A_SPLIT


def test_on_ranks():
    """The ranks have the same batch, so their average is the one-device gradient."""

    def run(rank):
        return {name: compare(name, "cpu", skip=["identical-batches"])[0] for name in ALL}

    for warned in run_ranks(run, group=True):
        assert {name: messages for name, messages in warned.items() if messages} == {}


@pytest.mark.parametrize("has_group", [True, None])
def test_ranks_exchange_gradients_through_clones_and_transforms(has_group):
    calls = {
        "clone": lambda model: lambda x: clone(model)(x),
        "shallow copy": copy.copy,
        "vmap": torch.vmap,
        "functional call": lambda model: (
            lambda x: functional_call(model, {name: 2 * each for name, each in model.named_parameters()}, x)
        ),
    }

    def run(wrap, x):
        models = {name: wrap(Base()) for name in calls}
        return {name: trained(model, x, calls[name](model)) for name, model in models.items()}

    for weights in run_ranks(lambda rank: run(ddpfix.prepare, rows().chunk(2)[rank]), group=has_group):
        torch.testing.assert_close(weights, run(lambda model: model, rows()))


class WithDefaults(Base):
    gain = 2

    def forward(self, x, mask=None, *, scale=2):
        return super().forward(x if mask is None else x * mask) * scale

    def loss(self, x, weight=3):
        return self.forward(x).sum() * weight * self.factor()

    @classmethod
    def factor(cls):
        return cls.gain if READS_THROUGH_METACLASS else 2


COMPILED = {
    "the model": lambda model: model,
    "a function": lambda model: lambda x: model(x.tanh()) + 1,
    "a parent": lambda model: nn.Sequential(nn.Tanh(), model),
    "forward": lambda model: model.forward,
    "another method": lambda model: model.loss,
    "a function that calls a method": lambda model: lambda x: model.loss(x.tanh()),
}


@pytest.mark.parametrize("what", COMPILED)
def test_on_one_device_it_compiles_to_one_graph(what):
    torch._dynamo.reset()
    for model in (WithDefaults(), ddpfix.prepare(WithDefaults(), strategy="none")):
        compiled = torch.compile(COMPILED[what](model), backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(rows()), COMPILED[what](WithDefaults())(rows()))


@pytest.mark.filterwarnings("ignore:ddpfix. uncompiled-replicas")
def test_a_compiled_function_does_not_bypass_the_split(two_gpus):
    model = ddpfix.prepare(WithDefaults().cuda())
    with gpus_at_work() as working:
        torch.compile(lambda x: model(x.tanh()), backend="eager")(rows("cuda"))
    assert len(working()) > 1


def test_own_type_in_compiled_code():
    def run(wrap):
        class Net(Base):
            scale = 2

            def forward(self, x):
                facts = self.__class__ is Net, {Net: 1}.get(type(self)), self._is_plain(), self.is_plain
                return super(type(self), self).forward(x) * type(self).scale * as_factor(*facts)

            def _is_plain(self):
                return type(self) in {Net}

            @property
            def is_plain(self):
                return type(self) is Net

        return torch.compile(wrap(Net()), backend="eager")(rows())

    torch.testing.assert_close(
        run(lambda model: ddpfix.prepare(model, strategy="none")), run(lambda net: net)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_strict", [True, False])
def test_export_and_tracing_with_default_arguments(is_strict):
    model, x = ddpfix.prepare(WithDefaults(), strategy="none"), rows()
    exported = torch.export.export(model, (x,), {"mask": x > 0}, strict=is_strict).module()
    torch.testing.assert_close(exported(x, mask=x > 0), model(x, x > 0))
    torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_and_diagnosing_do_not_run_the_finalizer():
    gc.collect()
    Finalized.calls = 0
    model = ddpfix.prepare(Finalized(), example=rows(), strategy="none")
    torch.jit.script(model)
    gc.collect()
    assert Finalized.calls == 0
    del model
    gc.collect()
    assert Finalized.calls == 1


def test_replicas_of_the_scripts_own_wrapper(two_gpus):
    class Net(Finalized):
        calls = 0

        def forward(self, x):
            return super(type(self), self).forward(x) * as_factor(type(self) is Net)

    plain, model = Net().cuda(), ddpfix.prepare(Net().cuda())
    torch.testing.assert_close(
        trained(model, rows("cuda"), nn.DataParallel(model)), trained(plain, rows("cuda"))
    )
    gc.collect()
    assert Net.calls == 0


def test_models_that_share_a_class_keep_their_own_sessions(two_gpus):
    split, whole = ddpfix.prepare(Base().cuda()), ddpfix.prepare(Base().cuda(), device_ids=[0])
    assert type(split) is type(whole)
    for model, count in [(split, 2), (clone(split), 2), (whole, 1), (clone(whole), 1)]:
        with gpus_at_work() as working:
            model(rows("cuda"))
        assert min(len(working() | {0}), 2) == count
    ddpfix.restore(whole)
    assert (type(whole) is Base, ddpfix.report(split).engine) == (True, "DataParallel")


def test_parametrization_of_the_root_comes_and_goes():
    model = ddpfix.prepare(nn.Linear(8, 8), strategy="none")
    expected = model(rows())
    nn.utils.parametrizations.weight_norm(model)
    torch.testing.assert_close(copy.deepcopy(model)(rows()), expected)
    nn.utils.parametrize.remove_parametrizations(model, "weight")
    torch.testing.assert_close(model(rows()), expected)
    assert (model.__class__, "weight" in vars(nn.Linear)) == (nn.Linear, False)
    assert type(ddpfix.restore(model)) is nn.Linear


def test_a_default_is_not_taken_for_a_part_of_the_batch(two_gpus):
    as_long_as_the_batch = torch.arange(6.0)

    class Net(Base):
        def forward(self, x, table=as_long_as_the_batch):
            return super().forward(x) * len(table)

    with gpus_at_work() as working:
        model = ddpfix.prepare(Net().cuda())
        torch.testing.assert_close(model(rows("cuda")), Net().cuda()(rows("cuda")))
    assert len(working()) > 1
    assert {finding.name for finding in ddpfix.report(model).findings} <= {"stray-tensor"}


def test_code_that_is_replaced_in_place():
    """As a notebook's autoreload does."""

    class Net(Base):
        def forward(self, x, k=1):
            return self.body(x) * k

    model = ddpfix.prepare(Net(), strategy="none")
    Net.forward.__defaults__ = (2,)
    torch.testing.assert_close(model(rows(), 1), model.body(rows()))
    Net.forward.__code__ = (lambda self, x, shift: self.body(x) + shift).__code__
    torch.testing.assert_close(model(rows(), shift=1), model.body(rows()) + 1)
    assert inspect.getfullargspec(model.forward).args == ["self", "x", "shift"]


def test_what_stays_visible():
    """docs/api.md lists these, with the spellings that work."""

    class Net(Base):
        def loss(self, x):
            return self.forward(x).sum()

    model = ddpfix.prepare(Net(), strategy="none")
    assert (type(model) is Net, model.__class__ is Net, Net.__subclasses__()) == (False, True, [Net])
    assert (model.__class__.__mro__, "loss" in vars(model.__class__)) == (Net.__mro__, True)
    assert inspect.unwrap(model.loss) is Net.loss
    assert len(stack_module_state([model.module, Net()])[0]["body.bias"]) == 2
    assert cloudpickle.loads(cloudpickle.dumps(model.__class__)) is Net

    Net.loss = lambda self, x, weight: self(x).sum() * weight
    with pytest.raises(TypeError):
        model.loss(rows(), 2)
    assert ddpfix.prepare(ddpfix.restore(model), strategy="none").loss(rows(), 0) == 0
