"""Trainer multiplies some losses by the number of devices. ddpfix leaves that as it is, and warns."""

import pytest

from ..oracle import assert_same_weights, differing_weights
from . import models
from .checks import assert_trained_right, matrix
from .models import dataset, one_device_weights
from .processes import in_one_process, on_ranks
from .test_trainer import STARTS, train

pytest.importorskip("transformers", minversion="4.57")


class TakesKeywords(models.Healthy):
    def forward(self, x, labels, **kwargs):
        return super().forward(x, labels)


class WithTheFix(TakesKeywords):
    accepts_loss_kwargs = False


class ReadsTheCount(models.Healthy):
    def forward(self, x, labels, **kwargs):
        return {"loss": super().forward(x, labels)["loss"] * len(x) / kwargs["num_items_in_batch"].item()}


@pytest.mark.parametrize("start", STARTS)
def test_warns_and_changes_nothing(start, tmp_path):
    stock = start(train, TakesKeywords, dataset(), tmp_path, prepared=False)[0]
    assert differing_weights(stock.weights, one_device_weights(TakesKeywords()))
    for result in start(train, TakesKeywords, dataset(), tmp_path):
        assert_same_weights(result.weights, stock.weights)
        assert result.seen["losses"] == pytest.approx(stock.seen["losses"], abs=2e-4)
        (finding,) = result.report.findings
        assert (finding.name, finding.patched) == ("trainer-scales-loss", False)
        assert "2 times" in finding.action
        assert "accepts_loss_kwargs = False" in finding.fix


@pytest.mark.parametrize(
    ("start", "kind", "averages"),
    [
        *matrix(STARTS, [WithTheFix, ReadsTheCount], [True], in_ci=[(on_ranks, WithTheFix, True)]),
        *matrix(STARTS, [TakesKeywords], [False], in_ci=[(in_one_process, TakesKeywords, False)]),
    ],
)
def test_a_loss_that_is_right_gets_no_warning(start, kind, averages, tmp_path):
    results = start(train, kind, dataset(), tmp_path, average_tokens_across_devices=averages)
    assert_trained_right(results, one_device_weights(models.Healthy()))
    assert not any(result.findings for result in results)
