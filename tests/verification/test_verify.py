"""Each call of `verify` imports torch anew, so each test checks several things."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import ddpfix
from ddpfix.simulator import why_unavailable

from ..cases import CASES
from ..cases.case import TwoLayers, features, plain_step
from ..conftest import has_real_gpus

HAS_REAL_GPUS = has_real_gpus(2)

pytestmark = pytest.mark.skipif(
    not HAS_REAL_GPUS and "needs torch" in (why_unavailable() or ""), reason="no GPUs and no simulator"
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def outcomes(verdict):
    """Stock DataParallel, stock DDP, and the same two under ddpfix."""
    return [run.outcome for run in verdict.runs]


def verify_case(name, **options):
    steps = []

    def build():
        model, step = CASES[name].build()
        steps[:] = [step]
        return model

    return ddpfix.verify(build, lambda model, index, rank: steps[0](model, index, rank), **options)


def test_dropout_batch_statistics_and_noise_are_not_faults():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
            self.recur = nn.GRU(8, 8, 2, dropout=0.3, batch_first=True)
            self.norm = nn.BatchNorm1d(5)

        def forward(self, x):
            hidden = self.norm(self.recur(self.attend(x))[0])
            return functional.dropout(hidden, 0.5, self.training) + torch.randn_like(hidden)

    random_state = torch.get_rng_state()
    verdict = ddpfix.verify(
        Net, lambda model, *_: model(torch.randn(6, 5, 8).cuda()).square().sum().backward()
    )
    assert verdict, str(verdict)
    assert outcomes(verdict) == ["same"] * 4
    assert "batch statistics, dropout, noise" in str(verdict)
    assert verdict.simulated != HAS_REAL_GPUS
    assert ("2 simulated GPUs" if verdict.simulated else "2 real GPUs") in str(verdict)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_stock_errors_after_cuda_was_used(two_gpus):
    batch = torch.randn(4, 8).cuda()

    class Net(TwoLayers):
        def forward(self, x):
            return self.first(x.to(next(self.parameters()).dtype))

    verdict = ddpfix.verify(Net, lambda model, index, rank: model(batch + rank).square().mean().backward())
    assert verdict, str(verdict)
    assert outcomes(verdict) == ["error", "error", "same", "same"]
    parallel, distributed = verdict.runs[:2]
    assert (parallel.step, distributed.step) == (0, 1)
    assert "StopIteration" in parallel.detail
    assert "Expected to have finished reduction" in distributed.detail
    assert verdict.simulated != HAS_REAL_GPUS


def test_silent_differences_show_with_one_batch_for_all_ranks_and_a_tiny_loss():
    class Net(TwoLayers):
        calls = 0

        def __init__(self):
            super().__init__()
            self.first.requires_grad_(False)

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    def step(model, index, rank):
        getattr(model, "module", model).first.requires_grad_(index >= 3)
        (1e-9 * model(features(0, 0)).square().mean()).backward()

    verdict = ddpfix.verify(Net, step)
    assert outcomes(verdict) == ["different", "different", "same", "same"]
    assert [(run.step, run.parameter) for run in verdict.runs[:2]] == [
        (1, "second.weight"),
        (3, "first.weight"),
    ]
    assert "silently different at step 3" in str(verdict)


def test_model_and_step_that_work_only_on_the_cpu():
    class Net(TwoLayers):
        def forward(self, x):
            return super().forward(x + torch.arange(8))

    def step(model, index, rank):
        functional.mse_loss(model(torch.randn(6, 8)), torch.randn(6, 8)).backward()

    verdict = ddpfix.verify(Net, step, gpus=3)
    assert outcomes(verdict) == ["error", "error", "same", "same"]  # so the runs did reach the GPUs
    assert "only on the CPU" in str(verdict)


def test_what_ddpfix_cannot_repair_is_false():
    """One small branch goes wrong on one rank at the last step, and noise defeats DataParallel's run."""

    class Net(TwoLayers):
        def forward(self, x, index):
            is_wrong = index == 5 and dist.is_initialized() and dist.get_rank() == 1
            chosen = torch.multinomial(torch.ones_like(x), 1)
            return self.first(x) * chosen + (2e-7 if is_wrong else 1e-7) * self.second(x)

    verdict = ddpfix.verify(
        Net, lambda model, i, rank: model(features(i, rank), i).square().mean().backward()
    )
    assert not verdict
    assert outcomes(verdict)[:2] == ["inconclusive", "different"]
    assert (verdict.runs[3].outcome, verdict.runs[3].step) == ("different", 5)
    assert verdict.runs[3].parameter == "second.weight"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


@on_linux
def test_hang_and_crash_are_ended_and_leave_no_process(tmp_path):
    def step(model, index, rank):
        (tmp_path / str(os.getpid())).touch()
        if isinstance(model, nn.DataParallel) and index == 1:
            (tmp_path / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
            os._exit(3)
        if isinstance(model, nn.parallel.DistributedDataParallel) and (index, rank) == (5, 1):
            return  # skips its last batch, so rank 0 waits
        plain_step(model, index, rank)

    verdict = ddpfix.verify(TwoLayers, step)
    assert outcomes(verdict) == ["error", "hang", "same", "same"]
    assert "status 3" in verdict.runs[0].detail
    assert verdict.runs[1].step == 5
    wait_until(lambda: not any(is_running(file.name) for file in tmp_path.iterdir()))


@on_linux
@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_caller_without_a_file_is_interrupted(how, tmp_path):
    cell = f"""
        import os, pathlib, signal, time, torch, ddpfix
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def step(model, index, rank):
            for pid in os.getppid(), os.getpid():
                pathlib.Path({str(tmp_path)!r}, f"{{pid}}.pid").touch()
            time.sleep(600)
        ddpfix.verify(lambda: torch.nn.Linear(2, 2), step)
    """
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(cell)], env=environment) as caller:
        try:
            wait_until(lambda: len([*tmp_path.glob("*.pid")]) == 2)
        finally:
            caller.send_signal(how)
    wait_until(lambda: not any(is_running(file.stem) for file in tmp_path.glob("*.pid")))
    assert [*tmp_path.glob("ddpfix-*")] == []


@pytest.mark.long
def test_step_that_fails_on_one_device_shows_its_own_traceback():
    with pytest.raises(RuntimeError, match="have to train on one device") as caught:
        ddpfix.verify(TwoLayers, lambda model, index, rank: model(features(0, 0, 4, 3)))
    message = str(caught.value)
    assert "shapes cannot be multiplied" in message
    assert __file__ in message
    assert os.path.dirname(ddpfix.__file__) not in message


def test_wrong_arguments():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="build must be a function"):
        ddpfix.verify(TwoLayers(), plain_step)
    with pytest.raises(TypeError, match="step must be a function"):
        ddpfix.verify(TwoLayers, None)
    with pytest.raises(ValueError, match="gpus must be from 2"):
        ddpfix.verify(TwoLayers, plain_step, gpus=1)
    with pytest.raises(TypeError, match="Make that object inside them"):
        ddpfix.verify(lambda: lock and TwoLayers(), plain_step)


@pytest.mark.parametrize(
    ("build", "step", "cause"),
    [
        (TwoLayers, lambda model, index, rank: model(features(0, 0)), "No parameter got a gradient"),
        pytest.param(lambda: (TwoLayers(), 0), plain_step, "returned a tuple", marks=pytest.mark.long),
        pytest.param(
            TwoLayers,
            lambda model, index, rank: (model(features(0, 0)).sum() / 0).backward(),
            "not finite",
            marks=pytest.mark.long,
        ),
    ],
)
def test_nothing_to_compare_is_an_error_and_not_a_pass(build, step, cause):
    with pytest.raises(RuntimeError, match=cause):
        ddpfix.verify(build, step)


@pytest.mark.long
def test_build_that_ignores_the_seed_is_not_a_pass():
    def build():
        torch.manual_seed(int.from_bytes(os.urandom(4), "little"))
        return TwoLayers()

    assert not ddpfix.verify(build, plain_step)


@pytest.mark.long
@pytest.mark.parametrize("fault", [1.0, 1.003])
def test_model_that_magnifies_rounding_neither_fails_nor_hides_a_small_fault(fault):
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__()
            for _ in range(6):
                self.extend([nn.Linear(512, 512), nn.ReLU()])
                nn.init.kaiming_normal_(self[-2].weight)

        def forward(self, x):
            return super().forward(x) * (fault if dist.is_initialized() else 1)

    def step(model, index, rank):
        model(torch.randn(255, 512).cuda()).mul(torch.randn(255, 512).cuda()).mean().backward()

    verdict = ddpfix.verify(Net, step)
    assert bool(verdict) == (fault == 1), str(verdict)


@pytest.mark.long
def test_mixed_precision_is_not_a_fault():
    def step(model, index, rank):
        with torch.autocast("cuda", torch.bfloat16):
            output = model(features(index, rank))
        output.float().square().mean().backward()

    assert ddpfix.verify(TwoLayers, step)


@pytest.mark.long
def test_options_of_a_build_that_prepares_apply_to_ddpfix_only():
    class Net(TwoLayers):
        def forward(self, x):
            return super().forward(x).cumsum(0)

    verdict = ddpfix.verify(lambda: ddpfix.prepare(Net(), split={"x": 0}), plain_step)
    assert outcomes(verdict) == ["different", "same", "different", "same"]


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_every_case(name):
    verdict = verify_case(name)
    under_ddpfix = dict(zip(("dp", "ddp"), outcomes(verdict)[2:], strict=True))
    assert {under_ddpfix[engine] for engine in CASES[name].engines} == {"same"}, str(verdict)
