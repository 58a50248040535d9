"""The measurement of `diagnose` against stock torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from ddpfix.simulator import why_unavailable
from sweeps import results


@pytest.mark.long
def test_it_agrees_with_stock_torch_and_can_disagree(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")
    if reason := why_unavailable():
        pytest.skip(reason)
    file = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "sweeps.findings", "gemma3_text", "vit", f"--results={file}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| fault found | 1 | 2 | 0 |" in done.stdout

    gemma, vit = results.load(file).values()
    gemma.cells, vit.cells = vit.cells, gemma.cells
    results.append(file, gemma)
    results.append(file, vit)
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 1
    assert "gemma3_text: false alarm" in done.stdout
    assert "vit: fault missed" in done.stdout
