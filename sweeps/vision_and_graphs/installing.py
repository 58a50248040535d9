"""Makes and enters this sweep's virtual environment: torchvision works only with the torch that it pins."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from .. import CACHE

_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_SOURCE = Path(__file__).parents[2] / "src"
_FOLDER = CACHE / "vision"
_PYTHON = _FOLDER / "bin" / "python"
_INSTALLED = _FOLDER / _REQUIREMENTS.name


def enter_environment() -> None:
    """Returns only inside the environment. Outside it, the command starts again there."""
    if Path(sys.prefix).resolve() == _FOLDER.resolve():
        return
    if not _INSTALLED.exists() or _INSTALLED.read_text() != _REQUIREMENTS.read_text():
        print(f"Installing the packages of {_REQUIREMENTS} in {_FOLDER}. They take about 6 GB.", flush=True)
        if not _PYTHON.exists():
            venv.create(_FOLDER, with_pip=True, symlinks=True)
        options = ["--quiet", "--no-compile", "--requirement", _REQUIREMENTS]
        subprocess.run([_PYTHON, "-m", "pip", "install", *options], check=True)
        shutil.copy(_REQUIREMENTS, _INSTALLED)
    os.execve(
        _PYTHON, [_PYTHON, "-m", __package__, *sys.argv[1:]], {**os.environ, "PYTHONPATH": str(_SOURCE)}
    )
