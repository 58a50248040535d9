"""A stray tensor is blamed on the line that hands it to a library, unless the library made it."""

import runpy

import pytest
import torch
from torch import nn

import ddpfix

from ..conftest import gpus

LIBRARY = """
import torch

def shifted(x, by):
    return x + by * 2

class Layer(torch.nn.Linear):
    def forward(self, x, **extras):
        x = shifted(super().forward(x), extras["offsets"][0])
        return x * extras["offsets"][0]

def faulty(x):
    return x + torch.ones(4)
"""


class Model(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.layer, self.shifted, self.faulty = library["Layer"](4, 4), library["shifted"], library["faulty"]

    def forward(self, x):
        x = self.layer(x, offsets=[torch.ones(4)])
        x = self.shifted(x, torch.ones(4))
        return self.faulty(x)


def diagnosed(model):
    return ddpfix.diagnose(model, torch.randn(4, 4))


def trained(model):
    with gpus(2):
        ddpfix.prepare(model.cuda())(torch.randn(4, 4).cuda())
        return ddpfix.report(model)


@pytest.mark.parametrize("report_of", [diagnosed, trained])
def test_each_stray_is_blamed_on_the_side_that_made_it(tmp_path, report_of):
    file = tmp_path / "site-packages/library.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    findings = report_of(Model(runpy.run_path(str(file)))).findings
    assert [(each.module, each.source) for each in findings] == [
        ("", "x = self.layer(x, offsets=[torch.ones(4)])"),
        ("", "x = self.shifted(x, torch.ones(4))"),
        ("", "return x + torch.ones(4)"),
    ]


@pytest.mark.parametrize("casts", [True, False])
def test_a_librarys_probe_is_a_finding_only_if_the_example_runs_it(casts):
    transformers = pytest.importorskip("transformers", minversion="5")

    class Net(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x.to(self.dtype) if casts else x)

    report = diagnosed(Net())
    assert [each.name for each in report.findings] == ["dtype-probe"] * casts
    assert any("dtype-probe" in note for note in report.notes) != casts
