"""Scripts that look at a model's class or methods. Each returns the same with `prepare` as without.

A script takes `wrap`, which puts a model on its device and may prepare it, and a batch on that device.
"""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import typing
from unittest import mock

import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap

SCRIPTS = {}
WRITING_A_CLASS = {}  # their forward writes a class attribute, which replicas would share


def script(function=None, *, table=SCRIPTS):
    return (
        table.setdefault(function.__name__, function) if function else functools.partial(script, table=table)
    )


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def trained(model, x, call=None):
    for _ in range(3):
        model.zero_grad()
        (call or model)(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    return [each.detach().cpu() for each in model.parameters()]


def as_factor(*facts):
    """A number that tells which of the facts hold."""
    return 1 + sum(bool(fact) / 2**index for index, fact in enumerate(facts)) / 4


@script(table=WRITING_A_CLASS)
def counter_in_forward(wrap, x):
    class Net(Base):
        steps = 0

        def forward(self, x):
            type(self).steps += 1
            return super().forward(x) * Net.steps / 4

    return trained(wrap(Net()), x), Net.steps


@script(table=WRITING_A_CLASS)
def counter_in_a_class_method(wrap, x):
    class Net(Base):
        steps = 0

        @classmethod
        def advance(cls):
            cls.steps += 1
            return cls.steps

        def forward(self, x):
            return super().forward(x) * self.advance() / 4

    return trained(wrap(Net()), x), Net.steps


@script(table=WRITING_A_CLASS)
def counter_that_is_inherited(wrap, x):
    class Parent(Base):
        steps = 0

    class Net(Parent):
        def forward(self, x):
            type(self).steps += 1
            return super().forward(x) * Net.steps / 4

    return trained(wrap(Net()), x), Net.steps, Parent.steps


@script
def class_attributes_from_outside_forward(wrap, x):
    class Net(Base):
        scale, spare = 1.0, 1

        def anneal(self):
            type(self).scale /= 2

        @classmethod
        def own_list(cls):
            if "made" not in cls.__dict__:
                cls.made = []
            return cls.made

        def forward(self, x):
            return super().forward(x) * Net.scale * type(self).scale

    model = wrap(Net())
    del type(model).spare
    type(model).added = 2
    model.own_list().append(1)
    weights = trained(model, x, lambda x: model.anneal() or model(x))
    return (
        weights,
        Net.scale,
        hasattr(Net, "spare"),
        Net.added,
        model.own_list(),
        dir(type(model)) == dir(Net),
    )


@script
def super_of_own_type(wrap, x):
    class Net(Base):
        def forward(self, x):
            return super(type(self), self).forward(x) + super(self.__class__, self).forward(x)

        def train(self, mode=True):
            return super(type(self), self).train(mode)

    return trained(wrap(Net()).train(), x)


@script
def super_of_own_type_beside_a_captured_layer(wrap, x):
    torch.manual_seed(1)
    layer = nn.Linear(8, 8)

    class Net(Base):
        def forward(self, x):
            return layer(super(type(self), self).forward(x)) * {Net: 2}[type(self)]

    model = Net()
    model.layer = layer
    return trained(wrap(model), x)


@script
def comparisons_in_forward_and_hooks(wrap, x):
    def factor(model):
        kind = type(model)
        return as_factor(
            kind == Net,
            kind != Base,
            kind in (Net, int),
            kind in {Net},
            isinstance(other, kind),
            issubclass(Net, kind),
            kind.__bases__ == (Base,),
            kind.forward is Net.forward,
            kind.mro() == Net.mro(),
            "forward" in vars(kind),
        )

    class Net(Base):
        def forward(self, x):
            return super().forward(x) * factor(self)

    other, model = Net(), wrap(Net())
    model.register_forward_hook(lambda module, args, out: out * factor(module))
    kind = type(model)
    return trained(model, x), factor(model), repr(kind), kind.__qualname__, inspect.signature(kind)


@script
def identity_in_own_code(wrap, x):
    class Parent(Base):
        def forward(self, x):
            return super().forward(x) * as_factor(Net is type(self))

    class Net(Parent):
        gain = 2

        def forward(self, x):
            return super().forward(x) * as_factor(self._is_plain(), self.is_plain, self.is_net())

        def _is_plain(self):
            kind = type(self)
            return kind is Net

        @property
        def is_plain(self):
            return type(self).__mro__[1] is Parent

        @classmethod
        def is_net(cls):
            return cls is Net

        def loss(self, x):
            return self.head(x) * vars(type(self))["gain"] * (id(type(self)) == id(Net))

    model = wrap(Net())
    return trained(model, x), model.loss(x), model._is_plain(), model.is_plain, model.is_net()


@script
def identity_beside_a_captured_layer_and_a_finalizer(wrap, x):
    torch.manual_seed(1)
    layer = nn.Linear(8, 8)

    class Net(Base):
        def forward(self, x):
            return layer(super().forward(x)) * as_factor(type(self) is Net)

        def __del__(self):
            pass

    model = Net()
    model.layer = layer
    return trained(wrap(model), x)


@script
def new_models_and_derived_classes(wrap, x):
    class Net(Base):
        derived = []

        def __init_subclass__(cls, tag=None):
            Net.derived.append((cls.__name__, tag))

    model = wrap(Net())

    class Doubled(type(model), abc.ABC, tag=1):
        def forward(self, x):
            return 2 * super().forward(x)

    before = trained(model, x)
    model.__class__ = type("InPlace", (type(model),), {"forward": lambda self, x: 3 * Net.forward(self, x)})
    made = type(model)()
    return (
        [before, trained(model, x), trained(wrap(Doubled()), x)],
        [Net.derived, Doubled.__bases__ == (Net, abc.ABC), type(made) is model.__class__],
    )


@script
def metaclass_and_abstract_base(wrap, x):
    class Registering(abc.ABCMeta):
        made, calls = [], []

        def __init__(cls, *args):
            super().__init__(*args)
            cls.made.append(cls.__name__)

        def __call__(cls):
            cls.calls.append(cls is Net)
            return super().__call__()

    class Net(Base, typing.Generic[typing.TypeVar("T")], metaclass=Registering):
        pass

    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))} - {kind}

    model = wrap(Net())
    type(model)()
    facts = isinstance(1, Net), issubclass(Base, type(model)), isinstance(type(model), Registering)
    return trained(model, x), Registering.made, Registering.calls, facts, descendants(Net)


@script
def pickled_class(wrap, x):
    model = wrap(Base())
    saved = pickle.dumps({"class": type(model)})
    facts = pickle.loads(saved)["class"] is Base, b"ddpfix" in saved
    return trained(model, x), facts, copy.deepcopy(type(model)) == Base


@script
def methods_patched_later(wrap, x):
    class Net(Base):
        def loss(self, x):
            return self.forward(x)

    model = wrap(Net())
    seen = [trained(model, x)]
    original = type(model).forward
    type(model).forward = lambda self, x: 2 * original(self, x)
    Net.loss = lambda self, x: self(x) + 1
    seen.append(trained(model, x, model.loss))
    Net.forward = lambda self, rows, scale=1: scale * original(self, rows)
    seen.append(trained(model, x, lambda x: model(rows=x, scale=3)))
    with mock.patch.object(type(model), "forward", lambda self, x: original(self, x) - 1):
        seen.append(trained(model, x))
    seen.append(trained(model, x))
    del Net.forward
    return seen, trained(model, x), inspect.signature(model.forward)


@script
def forward_wrapped_on_the_instance(wrap, x):
    model = wrap(Base())
    original = model.forward
    model.forward = lambda x: 2 * original(x)
    seen = trained(model, x), trained(model, x, model.forward)
    del model.forward
    return seen, trained(model, x)


@script
def introspection_of_methods(wrap, x):
    def passing_on(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    class Net(Base):
        def forward(self, x: torch.Tensor, /, mask=None, shift=1.0, *more, scale=2, **rest) -> torch.Tensor:
            """Scores."""
            scores = super().forward(x if mask is None else x * mask)
            return scores * scale + shift + len(more) + len(rest)

        def loss(self, x, *, weight):
            return self.forward(x) * weight

        @passing_on
        def decorated(self, x, k=3):
            return self.forward(x) * k

    def facts(method):
        code = method.__code__
        return (
            [inspect.getfullargspec(method), inspect.signature(method), inspect.getsource(method)],
            [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_posonlyargcount],
            [method.__defaults__, method.__kwdefaults__, method.__doc__, method.__qualname__],
            [inspect.ismethod(method), inspect.isfunction(method.__func__), typing.get_type_hints(method)],
            [inspect.unwrap(method.__func__) is inspect.unwrap(vars(Net)[method.__name__])],
        )

    def call(x):
        calls = model(x, shift=3), model(x, x > 0, 1.0, 4, 5, scale=1, other=0), model.loss(weight=2, x=x)
        return sum(calls) / 9 + model.decorated(x, k=1)

    model = wrap(Net())
    return trained(model, x, call), list(map(facts, (model.forward, model.loss, model.decorated)))


class Scaling:
    """An object that is called in place of a method."""

    def __call__(self, x):
        return x * 2


def _other_forward(kind, base_forward):
    def run(wrap, x):
        class Net(Base):
            forward = kind(Base.forward)

        model = wrap(Net())
        call = model if base_forward else lambda x: Base.forward(model, model(x))
        return trained(model, x, call), model.forward(x), inspect.signature(model.forward)

    return run


# Each makes a `forward` from the base class's. The flag says whether it runs the layers.
OTHER_FORWARDS = {
    "property": (lambda forward: property(lambda self: functools.partial(forward, self)), True),
    "property giving a child": (lambda forward: property(lambda self: self.body), False),
    "partial method": (
        lambda forward: functools.partialmethod(lambda self, x, k: k * forward(self, x), k=2),
        True,
    ),
    "dispatching method": (functools.singledispatchmethod, True),
    "static method": (lambda forward: staticmethod(lambda x: x * 2), False),
    "class method": (lambda forward: classmethod(lambda cls, x: x * len(cls.__name__)), False),
    "callable object": (lambda forward: Scaling(), False),
}
WITHOUT_A_SPLIT = {}  # the layers run where ddpfix splits nothing


@script(table=WITHOUT_A_SPLIT)
def function_transforms(wrap, x):
    models = [wrap(Base()) for _ in range(2)]
    weights, buffers = stack_module_state(models)
    skeleton = copy.deepcopy(models[0]).to("meta")
    ensemble = vmap(lambda weights, buffers: functional_call(skeleton, (weights, buffers), (x,)))
    own = {name: each.detach() for name, each in models[0].named_parameters()}
    by_sample = vmap(grad(lambda own, row: functional_call(models[0], own, (row[None],)).sum()), (None, 0))
    return ensemble(weights, buffers), by_sample(own, x)


for name, (kind, runs_layers) in OTHER_FORWARDS.items():
    (SCRIPTS if runs_layers else WITHOUT_A_SPLIT)[f"forward as a {name}"] = _other_forward(kind, runs_layers)


@script
def functional_call_with_other_weights(wrap, x):
    model = wrap(Base())

    def call(x):
        return functional_call(model, {name: each * 2 for name, each in model.named_parameters()}, (x,))

    return trained(model, x, call)


@script
def graph_module_that_is_edited(wrap, x):
    model = wrap(torch.fx.symbolic_trace(Base()))
    before = trained(model, x)
    next(node for node in model.graph.nodes if node.target == "tanh").target = "sigmoid"
    model.recompile()
    return before, trained(model, x)


class Finalized(Base):
    calls = 0

    def __del__(self):
        type(self).calls += 1


@script
def finalizer_runs_once_for_each_model(wrap, x):
    gc.collect()
    Finalized.calls = 0
    model = Finalized()
    model.body, model.helpers = Finalized(), [Finalized()]
    model = wrap(model)
    weights = trained(model, x)
    torch.save(model, io.BytesIO())
    getattr(model, "module", model).eval()
    copies = [copy.copy(model), copy.deepcopy(model)]
    gc.collect()
    counts = [Finalized.calls]
    del model, copies
    gc.collect()
    return weights, counts, Finalized.calls


def clone(module):
    """As learn2learn's `clone_module`."""
    twin = module.__new__(type(module))
    twin.__dict__ = module.__dict__.copy()
    twin._parameters = {name: each.clone() for name, each in module._parameters.items()}
    twin._modules = {name: clone(child) for name, child in module._modules.items()}
    return twin


@script
def second_order_meta_learning(wrap, x):
    model = wrap(Base())

    def adapted(x):
        learner = clone(model)
        inner = learner(x).square().mean()
        places = [(module._parameters, name) for module in learner.modules() for name in module._parameters]
        gradients = torch.autograd.grad(inner, [table[name] for table, name in places], create_graph=True)
        for (table, name), gradient in zip(places, gradients, strict=True):
            table[name] = table[name] - 0.5 * gradient
        return learner(x.flip(1))

    return trained(model, x, adapted)


@script
def shallow_copy(wrap, x):
    model = wrap(Base())
    return trained(model, x, copy.copy(model))


@script
def own_deepcopy(wrap, x):
    class Net(Base):
        def __deepcopy__(self, memo):
            twin = type(self).__new__(type(self))
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin

    twin = copy.deepcopy(wrap(Net()))
    return trained(twin, x), twin.__class__ is Net
