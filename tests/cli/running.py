import os
import subprocess
import sys
import textwrap

import pytest

import ddpfix
from ddpfix.simulator import why_unavailable

COMMAND = [sys.executable, "-m", "ddpfix"]

needs_simulator = pytest.mark.skipif("needs torch" in (why_unavailable() or ""), reason="torch is too old")


def ddpfix_command(*words, cwd=None, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run([*COMMAND, *words], cwd=cwd, env=environment, capture_output=True, text=True)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def assert_one_message(status, out, err, cause):
    assert (status, out) == (2, "")
    assert err.count("ddpfix: error:") == 1
    assert cause in err
    assert os.path.dirname(ddpfix.__file__) not in err
