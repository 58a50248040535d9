import os
import signal
import subprocess
import sys

import pytest

from .running import COMMAND, assert_one_message, ddpfix_command, needs_simulator, write

pytestmark = needs_simulator


def test_script_and_its_children_get_gpus(tmp_path):
    source = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
        from torch import multiprocessing, ones
        import neighbour

        def child(rank):
            print("child", ones(1).cuda(2).device)

        if __name__ == "__main__":
            print(sys.argv[1:], input(), os.environ["CUSTOMIZED"], flush=True)
            multiprocessing.spawn(child)
            ones(2).cuda(0) + ones(2).cuda(1)
    """
    write(tmp_path / "code/train.py", source)
    write(tmp_path / "code/neighbour.py", "")
    write(tmp_path / "site/sitecustomize.py", "import os; os.environ['CUSTOMIZED'] = 'too'")
    done = subprocess.run(
        [*COMMAND, "simulate", "--gpus", "3", "code/train.py", "--", "--gpus", "8", "-h"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        input="typed\n",
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["['--', '--gpus', '8', '-h'] typed too", "child cuda:2"]
    assert done.returncode == 1
    assert "3 simulated GPUs" in done.stderr
    assert "Expected all tensors to be on the same device" in done.stderr


def test_memory_gives_each_gpu_a_budget(tmp_path):
    script = write(tmp_path / "train.py", "import torch; torch.ones(200).cuda(); torch.ones(300).cuda(1)")
    done = ddpfix_command("simulate", "--memory", "1KiB", str(script))
    assert "GPU 1 has a total capacity of 1.00 KiB" in done.stderr
    assert "such as 8GB" in ddpfix_command("simulate", "--memory", "lots", str(script)).stderr


def test_ddp_runs_under_torchrun_and_passes_on_the_status(tmp_path):
    source = """
        import os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        rank = int(os.environ["LOCAL_RANK"])
        total = torch.tensor([rank + 1.0], device=rank)
        dist.all_reduce(total)
        if rank == 0:
            time.sleep(600)
        print(total.item(), total.device, dist.is_torchelastic_launched(), sys.argv[1:], flush=True)
        os._exit(7)
    """
    done = ddpfix_command("simulate", "--ddp", str(write(tmp_path / "train.py", source)), "--n", "1")
    assert done.stdout == "3.0 cuda:1 True ['--n', '1']\n"
    assert done.returncode == 7


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(
    ("options", "status"), [([], 5), pytest.param(["--ddp", "--gpus", "1"], 130, marks=pytest.mark.long)]
)
def test_ctrl_c_reaches_the_script(tmp_path, options, status):
    source = """
        import time
        try:
            print("ready", flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            print("saved", flush=True)
            raise SystemExit(5)
    """
    with subprocess.Popen(
        [*COMMAND, "simulate", *options, write(tmp_path / "train.py", source)],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "saved\n"
    assert process.returncode == status


@pytest.mark.parametrize(("words", "cause"), [([], "name the script"), (["absent.py"], "no file absent.py")])
def test_missing_script(words, cause):
    done = ddpfix_command("simulate", *words)
    assert_one_message(done.returncode, done.stdout, done.stderr, cause)


def test_number_of_gpus_is_checked():
    done = ddpfix_command("simulate", "--gpus", "0,1", __file__)
    assert done.returncode == 2
    assert "expected a number of GPUs" in done.stderr
