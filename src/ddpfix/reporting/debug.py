"""`DDPFIX_LOG=debug`: a line on standard error for each decision and each collective, on every rank.

Write `if debug.is_on: debug.log(...)`, so that no message is built when the log is off.
"""

import os
import sys
import time

is_on = False


def configure() -> None:
    """Read the environment. `prepare` calls this, so a script can set the variable itself."""
    global is_on
    is_on = os.environ.get("DDPFIX_LOG", "").strip().lower() == "debug"


def log(text: str) -> None:
    # One unbuffered write: ranks share the stream, and a job that hangs is killed before it flushes.
    sys.stderr.write(f"[ddpfix {time.strftime('%H:%M:%S')} rank {current_rank()}] {text}\n")
    sys.stderr.flush()


def current_rank() -> str:
    """From the default group, or else from the launcher."""
    import torch.distributed as dist  # here, so that reports can be read without torch

    if dist.is_available() and dist.is_initialized():
        return str(dist.get_rank())
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
