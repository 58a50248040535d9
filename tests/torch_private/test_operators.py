"""Each private name of torch's operators still exists, and means what `verify` and inspection expect."""

from importlib import import_module

import pytest
import torch
from torch import nn

from ddpfix.torch_private import operators


def test_the_modules_of_the_compiler_and_of_operators():
    assert issubclass(import_module(operators.COMPILER_PACKAGE).OptimizedModule, nn.Module)
    assert type(torch.ops.aten.add).__module__ == operators.OPERATORS_MODULE


def test_functional_dropout_goes_through_the_namespace(monkeypatch):
    monkeypatch.setitem(vars(operators.FUNCTIONAL_OPERATORS), "dropout", lambda *arguments: "replaced")
    assert nn.functional.dropout(torch.ones(2)) == "replaced"


def test_the_native_method_outlives_a_replacement(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", None)
    assert operators.native_tensor_method("uniform_")(torch.full([2], 5.0)).max() <= 1


def replacement(x):
    raise NotImplementedError


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_compiles_a_registered_function_as_the_operator():
    def caller(x):
        return replacement(x)

    operators.register_script_operator(replacement, "neg")
    assert torch.jit.script(caller)(torch.ones(1)) == -1
