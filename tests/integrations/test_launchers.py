"""The frameworks under their real launchers. Each process imports them afresh, so these are slow."""

import pytest

from ..conftest import gpus, has_real_gpus
from ..ranks import LOOPBACK, free_port
from . import models
from .checks import assert_names_the_fault, assert_trained_right
from .launched import results_in
from .processes import python

SCRIPT = ["-m", "tests.integrations.launched"]
long = pytest.mark.long


def check(launcher, framework, kind, folder, *settings):
    arguments = [*launcher, *SCRIPT, framework, kind.__name__, str(folder), *settings]
    if not has_real_gpus(2):
        with gpus(2):  # the command gives its GPUs to every process that this one starts
            starter = folder / "start.py"
        starter.write_text(f"import os, sys\nos.execv(sys.executable, [sys.executable, *{arguments!r}])\n")
        arguments = ["-m", "ddpfix", "simulate", "--gpus", "2", starter]
    status, output = python(*arguments)
    assert status == 0, output
    results = results_in(folder)
    assert_trained_right(results, models.one_device_weights(kind()))
    assert_names_the_fault(results, kind)


@long
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "fabric"])
def test_torchrun(framework, tmp_path):
    pytest.importorskip({"trainer": "transformers", "fabric": "lightning"}.get(framework, framework))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-addr={LOOPBACK}"]
    check([*torchrun, f"--master-port={free_port()}"], framework, models.Branch, tmp_path)


@long
def test_accelerate_launch(tmp_path):
    pytest.importorskip("accelerate")
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    address = [f"--main_process_ip={LOOPBACK}", f"--main_process_port={free_port()}"]
    check([*launch, *address], "accelerate", models.Outside, tmp_path)


@long
@pytest.mark.parametrize("kind", [models.Stray, models.Branch])
def test_notebook_launcher(kind, tmp_path):
    pytest.importorskip("accelerate")
    check([], "notebook", kind, tmp_path)


@pytest.mark.parametrize(
    ("strategy", "style", "kind"),
    [
        ("ddp", "automatic", models.Branch),
        pytest.param("ddp", "manual", models.Stray, marks=long),
        pytest.param("ddp_spawn", "automatic", models.Branch, marks=long),
        pytest.param("ddp_spawn", "manual", models.Reentrant, marks=long),
        pytest.param("ddp_notebook", "automatic", models.Unused, marks=long),
    ],
)
def test_lightnings_own_launchers(strategy, style, kind, tmp_path):
    pytest.importorskip("lightning")
    check([], "lightning", kind, tmp_path, strategy, style)


@long
def test_fabrics_own_launcher(tmp_path):
    pytest.importorskip("lightning")
    check([], "fabric", models.Branch, tmp_path)
