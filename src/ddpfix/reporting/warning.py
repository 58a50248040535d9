"""Shows a warning at the user's line."""

import warnings
from typing import Any

from .locations import Location, is_installed, users_line

_MODULE = "ddpfix"  # for filters such as `-W ignore:::ddpfix`
_registry: dict[Any, Any] = {}  # where `warnings` records what it has shown


def warn(text: str, about: Location | None = None, otherwise: Location | None = None) -> None:
    """At `about` if that line is the user's, and else at the user's line that is running.

    `otherwise` is for a thread that runs none of the user's code.
    """
    own = about if about is not None and not is_installed(about.file) else None
    file, line = own or users_line() or otherwise or about or Location("<ddpfix>", 0)
    warnings.warn_explicit(text, UserWarning, file, line, _MODULE, _registry)
