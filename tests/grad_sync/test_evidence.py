"""What the report says: parameters, ranks, steps and the user's line, in training and in a rehearsal."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpfix
from ddpfix.grad_sync.dry_run import dry_run
from ddpfix.grad_sync.rules import RULES, SAFEGUARDS
from ddpfix.reporting import Reporter

from ..cases import CASES
from ..cases.case import WIDTH, TwoLayers, plain_step
from ..cases.reduction import WithSpare
from ..training import assert_trains_right, batch, finding, names, stack
from .test_cases import ADVICE

SPARE = ("spare.bias", "spare.weight")


def rehearsed(build):
    model, step = build()
    reporter = Reporter("Net")
    dry_run(model, lambda: step(model, 0, 0), reporter)
    return reporter.report()


def trained(build):
    return assert_trains_right(build)[1]


both_ways = pytest.mark.parametrize("report_of", [rehearsed, trained])


def test_a_skipped_branch_comes_with_its_rank_and_step():
    report = trained(CASES["branch_first_skipped_late"].build)
    assert finding(report, "unused-parameter").parameters == SPARE
    assert finding(report, "unused-parameter").module == "spare"
    assert "spare.bias and spare.weight got no gradient on ranks 0 and 1 at step 5" in report.ddp_evidence


@both_ways
def test_a_layer_used_outside_forward(report_of):
    found = finding(report_of(CASES["parameter_used_outside_forward"].build), "used-outside-forward")
    assert found.parameters == SPARE
    assert found.source.startswith("head(model(")


# Not inside the tests: what travels to the ranks by value has no source lines there.
def scale_outside_forward():
    def step(model, index, rank):
        features = model(batch(index, rank))
        assert model.scale.shape == (WIDTH,)
        logits = features * model.scale.exp()
        logits.square().mean().backward()
        assert type(model.scale) is nn.Parameter

    model = TwoLayers()
    model.scale = nn.Parameter(torch.zeros(WIDTH))
    return model, step


class CheckpointedTwice(TwoLayers):
    def forward(self, x):
        once = checkpoint(self.second, self.first(x), use_reentrant=True)
        return checkpoint(self.second, once, use_reentrant=True)


@both_ways
def test_a_bare_parameter_used_outside_forward(report_of):
    found = finding(report_of(scale_outside_forward), "used-outside-forward")
    assert (found.parameters, found.source) == (("scale",), "logits = features * model.scale.exp()")


@both_ways
def test_the_second_use_under_reentrant_checkpoints(report_of):
    report = report_of(lambda: (CheckpointedTwice(), plain_step))
    found = finding(report, "reentrant-backward")
    assert found.parameters == ("second.bias", "second.weight")
    assert found.source == "return checkpoint(self.second, once, use_reentrant=True)"
    assert report.ddp_kwargs == {"static_graph": True}


@both_ways
def test_healthy_look_alikes_get_no_finding(report_of):
    class Net(TwoLayers):
        def forward(self, x):
            return checkpoint(self.second, self.first(self.first(x)), use_reentrant=True)

    def build():
        def step(model, index, rank):
            (model(batch(index, rank)).square().mean() + model.first.weight.norm()).backward()

        return Net(), step

    report = report_of(build)
    assert (names(report), report.ddp_kwargs) == (set(), {})


@both_ways
def test_the_search_cannot_fill_in_an_output_of_a_dataclass(report_of):
    @dataclass
    class Outputs:
        main: torch.Tensor
        spare: torch.Tensor

    class Net(WithSpare):
        def forward(self, x):
            return Outputs(super().forward(x), self.spare(x))

    def build():
        return Net(), lambda model, index, rank: model(batch(index, rank)).main.square().mean().backward()

    assert report_of(build).ddp_kwargs is None


@pytest.mark.parametrize(
    "name",
    [
        "output_left_out_of_loss",
        "reentrant_checkpoint_and_unused",
        "two_backward_passes_of_one_forward",
        "used_only_in_unsynced_micro_step",
        "children_called_directly",
        "two_tasks_then_one_backward",
        "gradient_penalty_alone",
        "healthy",
    ],
)
def test_a_rehearsal_gives_the_advice_that_training_gives(name):
    assert rehearsed(CASES[name].build).ddp_kwargs == ADVICE[name]


@pytest.mark.parametrize(("outputs", "unused"), [("logits", False), ("loss", True)])
def test_a_rehearsal_runs_backward_from_the_loss_or_else_from_all_outputs(outputs, unused):
    class Net(WithSpare):
        def forward(self, x):
            return {outputs: super().forward(x).sum(), "more": [self.spare(x)]}

    model, reporter = Net(), Reporter("Net")
    dry_run(model, lambda: model(batch(0, 0)), reporter)
    assert names(reporter.report()) == ({"unused-parameter"} if unused else set())


def test_a_rehearsal_with_nothing_to_train_says_so():
    model, reporter = stack().requires_grad_(False), Reporter("Net")
    dry_run(model, lambda: model(batch(0, 0)), reporter)
    assert "says nothing" in reporter.report().notes[0]


def test_every_safeguard_can_be_named_in_skip():
    assert set(SAFEGUARDS) - {rule.name for rule in RULES} == {"supervised-reduction"}
    assert ddpfix.report(ddpfix.prepare(stack(), skip=SAFEGUARDS)).findings == ()
