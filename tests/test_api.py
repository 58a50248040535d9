"""`prepare`, `report` and `restore`, on one device: what they change, refuse and leave alone."""

import json
import logging
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import ddpfix
from ddpfix.torch_private import modules as private

from .cases import CASES
from .cases.case import TwoLayers, features
from .healthy import HEALTHY

CPU_CASES = [
    "lambda_over_self",
    "device_probe_in_property",
    "hook_saving_activations",
    "global_and_numpy_tensors",
]


def snapshot(model):
    """The identity of all that a patch might touch."""
    spaces = [
        vars(torch),
        vars(torch.Tensor),
        vars(nn.Module),
        vars(nn.DataParallel),
        model.forward.__func__.__globals__,
    ]
    for module in model.modules():
        spaces += [
            vars(module),
            vars(type(module)),
            *(each for each in vars(module).values() if isinstance(each, dict)),
        ]
    weights = [
        (
            id(each),
            len(each._backward_hooks or ()),
            len(each._post_accumulate_grad_hooks or ()),
            vars(each).copy(),
        )
        for each in model.parameters()
    ]
    held = [
        {name: id(value) for name, value in space.items() if name != "__warningregistry__"}
        for space in spaces
    ]
    return type(model), held, weights


@pytest.mark.parametrize("name", CPU_CASES)
def test_restore_leaves_no_trace(name):
    model, _ = CASES[name].build()
    ddpfix.diagnose(model, torch.ones(4, 8))  # torch imports parts of itself on first use
    before, keys, weights = snapshot(model), list(model.state_dict()), list(model.parameters())
    assert ddpfix.prepare(model) is model
    assert ddpfix.report(model).findings
    assert list(model.state_dict()) == keys
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), weights, strict=True))
    assert ddpfix.restore(model) is model
    assert snapshot(model) == before
    with pytest.raises(ValueError, match="not prepared"):
        ddpfix.report(model)


def test_preparing_twice_changes_nothing_more():
    model = ddpfix.prepare(CASES["lambda_over_self"].build()[0], strategy="none")
    before = type(model), ddpfix.report(model)
    ddpfix.prepare(ddpfix.prepare(model), strategy="none")
    assert (type(model), ddpfix.report(model)) == before
    with pytest.raises(ValueError, match="restore"):
        ddpfix.prepare(model, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "DDP"}, "strategy 'DDP'. Did you mean 'ddp'"),
        ({"skip": ["dtype_probe"]}, "`skip`.*Did you mean 'dtype-probe'"),
        ({"skip": 3}, "`skip`"),
        ({"find_unused_params": True}, "find_unused_parameters"),
        ({"device_ids": [99]}, "`device_ids` names GPU 99"),
        ({"device_ids": 0}, "`device_ids` takes a list"),
        ({"device_ids": ["cpu"]}, "`device_ids` takes GPUs"),
        ({"split": {"xs": 0}}, "`split` names 'xs'.*Did you mean 'x'"),
        ({"split": {"x": "time"}}, r"split\['x'\]"),
        ({"gather": {"loss": "average"}}, r"gather\['loss'\]"),
        ({"gather": ["loss"]}, "`gather` takes a mapping"),
        ({"example": torch.ones(4, 3)}, "shapes cannot be multiplied"),
    ],
)
def test_bad_argument_leaves_the_model_untouched(arguments, message):
    model = TwoLayers()
    ddpfix.diagnose(model, torch.ones(4, 8))
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        ddpfix.prepare(model, **arguments)
    assert snapshot(model) == before


@pytest.mark.parametrize("function", [ddpfix.prepare, ddpfix.report, ddpfix.restore, ddpfix.diagnose])
@pytest.mark.parametrize(
    ("given", "remedy"), [(TwoLayers, "Make one"), (TwoLayers().state_dict(), "state dict"), ("bert", "str")]
)
def test_what_is_not_a_module_is_refused(function, given, remedy):
    with pytest.raises(TypeError, match=f"`model`.*{remedy}"):
        function(given)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_gets_no_finding_and_no_log(name, caplog):
    model, example = HEALTHY[name]()
    with caplog.at_level(logging.DEBUG, "ddpfix"):
        ddpfix.prepare(model)(example)
    assert (ddpfix.report(model).findings, caplog.messages) == ((), [])


def _quantized():
    return torch.ao.quantization.quantize_dynamic(TwoLayers(), {nn.Linear})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torch.jit.script(TwoLayers()), "TorchScript"),
        (lambda: torch.jit.trace(TwoLayers(), torch.ones(4, 8)), "TorchScript"),
        (lambda: TwoLayers().to("meta"), "meta"),
        (_quantized, "quantized"),
    ],
)
def test_model_that_cannot_be_patched_works_as_it_did(build, reason):
    model, x = build(), torch.ones(4, 8, device="meta" if reason == "meta" else "cpu")
    before = model(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(ddpfix.prepare(model)(x), before)
    assert [reason in str(each.message) for each in caught if "ddpfix" in str(each.message)] == [True]


def test_strict_prepare_that_raises_changes_nothing():
    model = TwoLayers().to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        ddpfix.prepare(model, strict=True)
    assert type(model) is TwoLayers


@pytest.mark.parametrize(
    "build", [nn.ReLU, lambda: nn.LazyLinear(2), lambda: TwoLayers().requires_grad_(False)]
)
def test_lazy_model_and_nothing_to_train(build):
    model = ddpfix.prepare(build(), example=features(0, 0).cpu())
    assert len(model(features(0, 0).cpu())) == 4
    assert ddpfix.report(model).findings == ()


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda model: [0] * 10_000_000, "more than 2,000 items"),
        (lambda model: _nested(10_000), "nested more than"),
        (lambda model: [[[] for _ in range(1000)] for _ in range(100)], "more than 20,000 objects"),
    ],
)
def test_report_says_where_inspection_stopped(make, limit):
    model = TwoLayers()
    model.held = make(model)
    model.cycle = [model.held, model]
    model.cycle.append(model.cycle)
    assert any("held" in note and limit in note for note in ddpfix.report(ddpfix.prepare(model)).notes)


def test_report_reads_like_compiler_output_and_converts_to_json():
    pytest.importorskip("pytorch_pretrained_bert")
    report = ddpfix.report(ddpfix.prepare(CASES["legacy_bert_masked_lm"].build()[0].half()))
    heading, blank, place, source, problem, action, fix = str(report).splitlines()
    assert heading == "ddpfix: BertForMaskedLM on one device, 1 patch"
    assert place == "  dtype-probe  bert  pytorch_pretrained_bert/modeling.py:727"
    assert (blank, "next(self.parameters()).dtype" in source, "StopIteration" in problem) == ("", True, True)
    assert "torch.float16" in action
    assert fix.endswith("self.embeddings.word_embeddings.weight.dtype")
    assert json.loads(report.to_json())["findings"][0]["line"] == 727


def test_prepare_imports_no_optional_package_and_no_simulator():
    script = "import sys, ddpfix, torch; ddpfix.prepare(torch.nn.ReLU())(torch.ones(1)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "ddpfix.session" in loaded.split()
    assert not {"transformers", "accelerate", "lightning", "ddpfix.simulator", "torch._dynamo"} & set(
        loaded.split()
    )


def test_private_names_of_modules_still_exist():
    module, rnn = nn.Linear(1, 1), nn.LSTM(1, 1)
    tables = (*private.TENSOR_TABLES, *private.FORWARD_HOOK_TABLES, *private.HOOK_OPTION_TABLES)
    for name in (*tables, *private.BACKWARD_HOOK_TABLES, private.COMPILED_CALL, private.CALL):
        assert hasattr(module, name), name
    assert vars(rnn).keys() >= private.RNN_CACHES
    assert private.IS_REPLICA in vars(getattr(module, private.REPLICATE)())
    assert private.is_compiled(torch.compile(module))
    assert private.is_compiled(torch.compile(lambda: None))
    assert not (private.is_tracing() or private.is_transformed() or private.active_modes())
    assert torch.vmap(lambda x: x + private.is_transformed())(torch.zeros(1)).item() == 1
    marked = module.weight * 2
    private.mark_as_parameter(marked)
    assert isinstance(marked, nn.Parameter)
    assert (private.version_of(marked.add_(1)), private.base_of(marked[0]) is marked) == (1, True)
    seen = []
    marked.register_hook(
        lambda _: private.at_end_of_backward(lambda: seen.append(private.backward_keeps_graph()))
    )
    marked.sum().backward(retain_graph=True)
    marked.sum().backward()
    assert seen[0]
    assert not seen[1] or torch.__version__ < "2.6"
