"""Shows a warning at the user's line, and on one of the ranks that have it."""

import atexit
import contextlib
import hashlib
import os
import re
import stat
import sys
import time
import warnings
from collections import Counter
from typing import Any

from .locations import Location, is_installed, users_line

_MODULE = "ddpfix"  # for filters such as `-W ignore:::ddpfix`
_WAIT_SECONDS = 3
_registry: dict[Any, Any] = {}  # where `warnings` records what it has shown
_occurrences: Counter[str] = Counter()  # by subject: a later model may have the same fault


def warn(
    text: str, about: Location | None = None, otherwise: Location | None = None, *, subject: object = None
) -> None:
    """At `about` if that line is the user's, and else at the user's line that is running.

    `otherwise` is for a thread that runs none of the user's code. Ranks have the same warning if its
    `subject`, by default its text, has the same `repr`.
    """
    own = about if about is not None and not is_installed(about.file) else None
    file, line = own or users_line() or otherwise or about or Location("<ddpfix>", 0)
    log = _log_that_gets(text, line)
    if log is None or _is_first_rank_to_say(repr((log, subject or text))):
        warnings.warn_explicit(text, UserWarning, file, line, _MODULE, _registry)


def _log_that_gets(text: str, line: int) -> str | None:
    """A name for where this rank's warning ends up. None if it may not be read there, or if it raises.

    Many scripts silence all ranks but one, and such a rank must not speak for the others.
    """
    for action, message, category, module, lineno in warnings.filters:
        is_match = _matches(message, text) and _matches(module, _MODULE) and lineno in (0, line)
        if is_match and issubclass(UserWarning, category):
            if action in ("ignore", "error"):
                return None
            break
    if getattr(warnings.showwarning, "__module__", None) not in ("warnings", "_py_warnings"):
        return None  # as under `logging.captureWarnings`
    try:
        status = os.fstat(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        return "the launcher's" if sys.stderr is not None else None
    if os.path.samestat(status, os.stat(os.devnull)):
        return None
    return f"file {status.st_dev} {status.st_ino}" if stat.S_ISREG(status.st_mode) else "the launcher's"


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))


def _is_first_rank_to_say(subject: str) -> bool:
    """One increment in the group's store. It is no collective, and does not wait for any other rank."""
    import torch.distributed as dist  # here, so that reports can be read without torch
    from torch.utils.data import get_worker_info

    from ..torch_private.reducer import store_of

    # A loader's worker must not use the connection that it has inherited.
    if not (dist.is_available() and dist.is_initialized()) or get_worker_info() is not None:
        return True
    _occurrences[subject] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # torchrun's store outlives a restart
    key = f"ddpfix/warned/{attempt}/{_occurrences[subject]}/{hashlib.sha256(subject.encode()).hexdigest()}"
    if dist.get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        atexit.register(_wait_for_other_ranks, key, time.monotonic() + _WAIT_SECONDS)
    try:
        assert dist.group.WORLD is not None
        return store_of(dist.group.WORLD).add(key, 1) == 1
    except (AttributeError, RuntimeError):  # the store's host may have finished and gone
        return True


def _wait_for_other_ranks(key: str, deadline: float) -> None:
    """For the store's host, just after a warning: torch prints a stack trace on a rank that finds it gone."""
    import torch.distributed as dist

    from ..torch_private.reducer import store_of

    with contextlib.suppress(AttributeError, RuntimeError):
        while time.monotonic() < deadline and (group := dist.group.WORLD) is not None:
            if store_of(group).add(key, 0) >= group.size():
                return
            time.sleep(0.01)
