"""`diagnose` names each fault that one process can show, and leaves no trace."""

import copy
import random

import pytest
import torch
from torch import nn

import ddpfix

from ..cases import CASES
from ..cases.case import TwoLayers
from ..conftest import gpus
from ..healthy import HEALTHY

# The finding, and a part of its source line or the name of one of its parameters.
EXPECTED = {
    "legacy_bert_masked_lm": ("dtype-probe", "next(self.parameters())"),
    "dtype_probe_after_cast": ("dtype-probe", "next(self.parameters())"),
    "device_probe_in_property": ("dtype-probe", "for p in self.parameters()"),
    "parameter_as_tensor_factory": ("dtype-probe", "next(self.parameters())"),
    "probe_of_child_in_helper": ("dtype-probe", "module.parameters()"),
    "penalty_over_parameters": ("dtype-probe", "named_parameters()"),
    "submodule_through_global": ("captured-submodule", "pretrained.get_input_embeddings"),
    "submodule_in_closure_cell": ("captured-submodule", "shared(x)"),
    "lambda_over_self": ("captured-submodule", "self.encode = lambda"),
    "forward_chosen_in_constructor": ("captured-submodule", "self.second("),
    "partials_in_dispatch_table": ("captured-submodule", "self.table"),
    "registered_modules_in_plain_list": ("captured-submodule", "self.order"),
    "unregistered_frozen_module": ("unregistered-module", "self.teacher"),
    "helper_object_holding_model": ("captured-submodule", "self.net.second"),
    "hook_saving_activations": ("captured-submodule", "self.seen"),
    "parameter_in_hook_closure": ("captured-submodule", "output * gain"),
    "counter_advanced_in_forward": ("lost-state", "self.calls += 1"),
    "loss_term_left_on_module": ("lost-state", "self.sparsity ="),
    "tensor_attribute_on_cpu": ("stray-tensor", "self.mixing"),
    "tensors_in_containers_on_first_gpu": ("stray-tensor", "self.stats"),
    "factory_without_device": ("stray-tensor", "torch.arange(WIDTH)"),
    "hard_coded_device_in_forward": ("stray-tensor", "device=DEVICE"),
    "device_remembered_in_constructor": ("stray-tensor", "self.device"),
    "global_and_numpy_tensors": ("stray-tensor", "OFFSETS"),
    "stray_on_rare_branch": ("stray-tensor", "torch.eye"),
    "batch_in_dataclass": ("split-argument", "def forward"),
    "per_sample_list_beside_tensor": ("split-argument", "def forward"),
    "arguments_without_batch_dimension": ("split-argument", "def forward"),
    "result_in_dataclass": ("joined-result", "def forward"),
    "mean_loss_over_uneven_split": ("joined-result", "def forward"),
    "loss_over_unevenly_labelled_tokens": ("joined-result", "def forward"),
    "packed_sequences": ("joined-result", "def forward"),
    "loss_across_samples": ("runs-whole", "def forward"),
    "time_major_input": ("split-argument", "def forward"),
    "training_through_own_method": ("forward-bypassed", ""),
    "children_called_directly": ("forward-bypassed", ""),
    "two_backward_passes_of_one_forward": ("forward-bypassed", ""),
    "unused_parameter_gets_no_gradient": ("unused-parameter", "spare.weight"),
    "bert_pooler_left_out": ("unused-parameter", "bert.pooler.dense.weight"),
    "branch_differs_between_ranks": ("unused-parameter", "spare.weight"),
    "branch_first_skipped_late": ("unused-parameter", "spare.weight"),
    "branch_first_taken_late": ("unused-parameter", "spare.weight"),
    "output_left_out_of_loss": ("unused-parameter", "spare.weight"),
    "used_only_in_unsynced_micro_step": ("unused-parameter", "spare.weight"),
    "gradient_penalty_alone": ("unused-parameter", "second.bias"),
    "frozen_after_wrapping": ("unused-parameter", "first.weight"),
    "parameter_used_outside_forward": ("used-outside-forward", "spare.weight"),
    "used_outside_forward_and_dynamic": ("used-outside-forward", "spare.weight"),
    "two_tasks_then_one_backward": ("used-outside-forward", "spare.weight"),
    "reentrant_checkpoint_and_unused": ("reentrant-backward", "use_reentrant=True"),
    "reentrant_checkpoint_of_shared_layer": ("reentrant-backward", "use_reentrant=True"),
    "cache_buffer_sized_by_input": ("lost-state", "self.ramp ="),
}
BUILT_ON_A_GPU = {"unregistered_frozen_module", "tensors_in_containers_on_first_gpu"}


def _check_case(name, device):
    model, step = CASES[name].build()
    model.to(device)
    before = copy.deepcopy(model.state_dict())
    report = ddpfix.diagnose(model, lambda model: step(model, 4, 0))
    kind, evidence = EXPECTED[name]
    assert any(
        each.name == kind and (evidence in each.source or evidence in each.parameters)
        for each in report.findings
    ), report
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None and each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in BUILT_ON_A_GPU])
def test_case_on_the_cpu(name):
    _check_case(name, "cpu")


@pytest.mark.parametrize("name", [name for name in EXPECTED if CASES[name].kind in ("strays", "captures")])
def test_case_on_a_gpu(name):
    with gpus(2):
        _check_case(name, "cuda")


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model(name):
    model, example = HEALTHY[name]()
    assert ddpfix.diagnose(model).findings == ()
    report = ddpfix.diagnose(model, example)
    assert (report.findings, report.ddp_kwargs) == ((), {})


@pytest.mark.parametrize(
    "send", [torch.Tensor.cuda, lambda tensor: tensor.to("cpu"), lambda tensor: tensor.to("cuda")]
)
def test_tensor_sent_to_the_current_device_is_no_fault(send):
    class Model(TwoLayers):
        def forward(self, x):
            return super().forward(x + send(torch.ones(8)))

    assert ddpfix.diagnose(Model(), torch.randn(4, 8)).findings == ()


def test_it_leaves_no_trace():
    class Model(TwoLayers):
        def __init__(self):
            super().__init__()
            self.norm, self.log, self.calls = nn.BatchNorm1d(8), [], 0

        def forward(self, x):
            self.calls += 1
            self.log.append(random.random())
            self.first.weight.data.mul_(0.5)
            return super().forward(self.norm(x.add_(torch.randn(8, device=x.device))))

    model, x = Model(), torch.ones(4, 8)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    ddpfix.diagnose(model, x)
    ddpfix.diagnose(model, lambda twin: twin(x.clone()).sum() + model.second.weight.sum())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert (random.getstate(), model.log, model.calls, type(model)) == (before[2], [], 0, Model)
    assert x.eq(1).all()
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("form", [lambda x: (x, 2.0), lambda x: [x, 2.0], lambda x: {"x": x, "scale": 2.0}])
def test_prepare_reports_the_examples_findings_up_front(form):
    class Model(TwoLayers):
        def forward(self, x, scale):
            return self.first(x + torch.ones(8)) * scale

    found = ddpfix.diagnose(Model(), form(torch.randn(4, 8)))
    prepared = ddpfix.report(ddpfix.prepare(Model(), example=form(torch.randn(4, 8))))
    assert {each.name for each in found.findings} == {"stray-tensor", "unused-parameter"}
    assert (prepared.findings, prepared.ddp_kwargs) == (found.findings, {"find_unused_parameters": True})


def test_report_says_what_it_could_not_see():
    assert "Without an example" in str(ddpfix.diagnose(TwoLayers()))


def test_a_notebook_shows_the_report_as_print_does():
    report = ddpfix.diagnose(TwoLayers())
    assert repr(report).splitlines()[0] == str(report).splitlines()[0] == "ddpfix: TwoLayers, no findings"
