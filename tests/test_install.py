"""Installed outside the checkout, with only the required dependencies, the demo runs."""

import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_demo_from_a_wheel_and_from_git(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    url, commands = f"git+{ROOT.as_uri()}", tmp_path / "env" / "bin"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", ".", url)
    venv.create(tmp_path / "env", with_pip=True)
    run(commands / "pip", "install", f"torch=={version('torch').partition('+')[0]}")
    for source in (next(tmp_path.glob("ddpfix-*.whl")), url):
        run(commands / "pip", "install", source)
        assert "transformers" not in run(commands / "pip", "list")
        shown = run(commands / "ddpfix", "demo")
        assert "StopIteration" in shown
        assert "dtype-probe" in shown
        assert list((tmp_path / "env").glob("lib/*/site-packages/ddpfix/py.typed"))
        run(commands / "pip", "uninstall", "--yes", "ddpfix")
