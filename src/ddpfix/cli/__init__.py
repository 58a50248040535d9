"""The `ddpfix` command. Each subcommand is a module with `run`, imported only when it is asked for."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module

from .arguments import parser
from .terminal import CommandError, show_error

__all__ = ["main"]

_COULD_NOT_RUN = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser().parse_args(words or ["--help"])
    arguments.words = words  # for a command that has to restart itself
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch warns, but needs no NumPy
    try:
        status: int = import_module(f".{arguments.command}", __name__).run(arguments)
        sys.stdout.flush()
    except CommandError as error:
        show_error(error)
        return _COULD_NOT_RUN
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _COULD_NOT_RUN
    except Exception:  # Python's own status would be 1, which means findings
        traceback.print_exc()
        show_error(CommandError("the error above was not foreseen, and is probably a bug in ddpfix."))
        return _COULD_NOT_RUN
    return status
