"""Let another Python command take this process's place."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

HIDDEN_CUDA = {"CUDA_VISIBLE_DEVICES": ""}


def become_python(arguments: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """The exit status, the signals and the terminal are then the new command's own."""
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    sys.stdout.flush()
    if sys.platform == "win32":  # its exec returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
