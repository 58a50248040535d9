"""A sample of the sweep over transformers' architectures, run by its own command."""

import subprocess
import sys
from pathlib import Path

import pytest

from ddpfix.simulator import why_unavailable
from sweeps import results

# What default DDP makes of each. ddpfix must get all of them right, on every GPU.
SAMPLE = {"gpt2": results.RIGHT, "mixtral": results.RIGHT, "vit": results.RIGHT, "xlnet": results.ERROR}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    pytest.importorskip("transformers", minversion="5.27")
    if reason := why_unavailable():
        pytest.skip(reason)
    file = tmp_path_factory.mktemp("sweep") / "results.jsonl"
    command = [sys.executable, "-m", "sweeps.transformers_models", *SAMPLE, "--jobs=2", f"--results={file}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return results.load(file)


@pytest.mark.parametrize("name", SAMPLE)
def test_architecture(found, name):
    cells = found[name].cells
    assert cells["ddpfix, 2 GPUs"].verdict == cells["ddpfix, 3 GPUs"].verdict == results.RIGHT
    assert cells["ddpfix, two ranks"].verdict in (results.RIGHT, results.WARNED)
    assert cells["stock DDP"].verdict == SAMPLE[name]


def test_the_comparison_can_fail(found):
    """Stock DataParallel takes the mean of two means over different numbers of labels."""
    assert found["gpt2"].cells["stock DataParallel"].verdict == results.WRONG_WHEN_RAGGED
