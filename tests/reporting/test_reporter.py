"""What is logged and warned, where, and what a finding says was done."""

import logging
import runpy
import warnings

import pytest
import torch
from torch import nn

import ddpfix

from ..conftest import gpus
from ..ranks import run_ranks


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare, self.calls = nn.Linear(4, 4), nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        return self.used(x.to(next(self.parameters()).dtype))


def actions(model):
    return {each.name: each.action for each in ddpfix.report(model).findings}


def unneeded(model):
    return {name for name, action in actions(model).items() if action.startswith("not needed")}


def test_patches_for_replicas_are_not_claimed_under_ddp():
    def train(rank):
        model = ddpfix.prepare(Counting())
        model(torch.randn(4, 4)).sum().backward()
        return unneeded(model), actions(model)

    for names, said in run_ranks(train):
        assert names == {"lost-state", "dtype-probe"} == said.keys() - {"unused-parameter"}
        assert "under DistributedDataParallel" in said["lost-state"]


def test_patches_for_ranks_are_not_claimed_under_data_parallel():
    with gpus(2):
        x = torch.randn(4, 4).cuda()
        model = ddpfix.prepare(Counting().cuda(), example=x)
        model(x)
        assert unneeded(model) == {"unused-parameter"}
        assert "joined" in actions(model)["lost-state"]


def test_patches_are_logged_once_there_are_several_devices(caplog):
    with gpus(2), caplog.at_level(logging.DEBUG, "ddpfix"):
        model = ddpfix.prepare(Counting())
        model(torch.randn(4, 4))
        assert (caplog.messages, unneeded(model)) == ([], {"lost-state", "dtype-probe"})
        for _ in range(2):
            model.cuda()(torch.randn(4, 4).cuda())
        assert [caplog.text.count(f" {name}  ") for name in ("lost-state", "dtype-probe")] == [1, 1]
        assert unneeded(model) == set()


def test_patch_that_one_gpu_needs_is_logged(caplog):
    class Model(Counting):
        shift = torch.ones(4)

        def forward(self, x):
            return super().forward(x + self.shift)

    with gpus(1):
        model = ddpfix.prepare(Model().cuda())
        assert caplog.messages == []
        model(torch.randn(4, 4).cuda())
        assert ["stray-tensor" in each for each in caplog.messages] == [True]


LIBRARY = """
import torch

class Pairs(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) @ x.T

def fit(model):
    model(torch.randn(4, 4).cuda())
"""


@pytest.mark.parametrize(("folder", "source"), [("site-packages", '["fit"](model)'), ("own", "def forward")])
def test_warning_is_at_the_users_line(tmp_path, folder, source):
    file = tmp_path / folder / "library.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    library = runpy.run_path(str(file))
    with gpus(2), pytest.warns(UserWarning, match="runs-whole") as caught:
        model = ddpfix.prepare(library["Pairs"](4, 4).cuda())
        library["fit"](model)
    (shown,) = (
        warnings.formatwarning(each.message, each.category, each.filename, each.lineno) for each in caught
    )
    assert source in shown.splitlines()[-1]


def test_warnings_can_be_filtered_by_module():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", module="ddpfix")
        model = ddpfix.prepare(nn.Linear(2, 2, device="meta"))
    assert [each.name for each in ddpfix.report(model).findings] == ["left-as-it-is"]
