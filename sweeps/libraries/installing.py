"""Keeps the packages in a folder of their own, so that the environment stays as it is."""

import shutil
import subprocess
import sys
from pathlib import Path

from .. import CACHE

_REQUIREMENTS = Path(__file__).parents[1] / "requirements.txt"
_FOLDER = CACHE / "packages"
_INSTALLED = _FOLDER / _REQUIREMENTS.name


def make_importable() -> None:
    if not _INSTALLED.exists() or _INSTALLED.read_text() != _REQUIREMENTS.read_text():
        print(f"Installing the packages of {_REQUIREMENTS} in {_FOLDER}", flush=True)
        shutil.rmtree(_FOLDER, ignore_errors=True)
        options = [
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--target",
            _FOLDER,
            "--requirement",
            _REQUIREMENTS,
        ]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        shutil.copy(_REQUIREMENTS, _INSTALLED)
    sys.path.append(str(_FOLDER))
