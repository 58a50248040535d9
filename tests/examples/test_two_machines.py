import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_machines.py"


@pytest.mark.long
def test_two_launchers_end_with_the_same_weights():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=260)
    assert result.returncode == 0, result.stderr
    pattern = r"machine (\d), rank \1, cpu: 8 batches to an epoch, accuracy (\S+), weights sum to (\S+)"
    machines, accuracies, sums = zip(*re.findall(pattern, result.stdout), strict=True)
    assert sorted(machines) == ["0", "1"]
    assert len(set(sums)) == 1
    assert float(accuracies[0]) > 0.9
