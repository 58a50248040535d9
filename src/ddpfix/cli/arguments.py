"""The command line and its help. Nothing here imports torch."""

import argparse
from typing import Any

from .. import __version__
from ..utils.sizes import bytes_in

_EXAMPLES = """\
examples:
  ddpfix check train.py:build_model       find what would go wrong on several GPUs
  ddpfix check --hf google-bert/bert-base-uncased
  ddpfix verify --ddp train.py            prove that a script trains as on one GPU
  ddpfix simulate --gpus 2 train.py       run a script on GPUs that you do not have
  ddpfix rules dtype-probe                explain a finding
  ddpfix demo                             watch a model fail, and then train right
"""
_CHECK_EXAMPLES = """\
examples:
  ddpfix check train.py:build_model
  ddpfix check package.models:Net --format json
  ddpfix check --hf google-bert/bert-base-uncased
  ddpfix check nets.py:Encoder nets.py:Decoder --fail-on warning --format github

exit status: 0 with no findings that fail, 1 with some, 2 when it could not check a target
"""
_SIMULATE_EXAMPLES = """\
examples:
  ddpfix simulate --gpus 2 train.py --epochs 1
  ddpfix simulate --gpus 2 --ddp train.py --epochs 1
  ddpfix simulate --gpus 2 --memory 8GB train.py

Whatever follows SCRIPT is the script's. The exit status is the script's too.
"""
_VERIFY_EXAMPLES = """\
examples:
  ddpfix verify train.py --epochs 1
  ddpfix verify --ddp --gpus 3 -m package.train

The script really runs, on N GPUs and then on one, each time up to optimizer step K.
Whatever it writes before then is written. The GPUs are simulated unless there are N.

exit status: 0 for the same, 1 for a difference, an error or a hang on several GPUs,
2 when it could not tell
"""
_RULES_EXAMPLES = """\
examples:
  ddpfix rules
  ddpfix rules dtype-probe
  ddpfix rules "Expected to have finished reduction"
"""
_STYLE: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="ddpfix",
        description="Find out, without GPUs, whether a PyTorch model trains the same on several.",
        epilog=_EXAMPLES,
        **_STYLE,
    )
    root.add_argument("--version", action="version", version=f"ddpfix {__version__}")
    commands = root.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def command(name: str, summary: str, examples: str | None = None) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, epilog=examples, **_STYLE)

    check = command("check", "report a model's multi-GPU faults", _CHECK_EXAMPLES)
    subject = check.add_mutually_exclusive_group(required=True)
    subject.add_argument(
        "targets",
        nargs="*",
        default=[],
        metavar="TARGET",
        help="FILE.py:NAME or MODULE:NAME, where NAME is a model, a class, or a function that returns "
        "the model or (model, example)",
    )
    subject.add_argument(
        "--hf",
        nargs="+",
        action="extend",
        metavar="NAME_OR_FOLDER",
        help="transformers models, with a made-up batch",
    )
    check.add_argument(
        "--format",
        choices=("text", "json", "github"),
        default="text",
        help="default: text. github: workflow annotations",
    )
    check.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="leave this finding out. Repeat it for more.",
    )
    check.add_argument(
        "--fail-on",
        choices=("finding", "warning"),
        default="finding",
        help="what gives exit status 1: any finding (the default), or only one that prepare cannot patch",
    )

    simulate = command("simulate", "run an unmodified script on simulated GPUs", _SIMULATE_EXAMPLES)
    simulate.add_argument("--gpus", type=_gpu_count, default=2, metavar="N", help="default: 2")
    simulate.add_argument(
        "--memory", type=_size, metavar="SIZE", help="of each GPU, such as 8GB. default: no limit"
    )
    simulate.add_argument("--ddp", action="store_true", help="one process to a GPU, under torchrun")
    _add_script(simulate)
    simulate.usage = "%(prog)s [-h] [--gpus N] [--memory SIZE] [--ddp] (SCRIPT | -m MODULE) [ARGS]"

    verify = command(
        "verify", "check that a script trains the same on several GPUs as on one", _VERIFY_EXAMPLES
    )
    verify.add_argument("--gpus", type=_gpu_count, default=2, metavar="N", help="default: 2")
    verify.add_argument("--ddp", action="store_true", help="one process to a GPU, as under torchrun")
    verify.add_argument(
        "--steps", type=_step_count, default=6, metavar="K", help="optimizer steps. default: 6"
    )
    verify.add_argument("--format", choices=("text", "json"), default="text", help="default: text")
    _add_script(verify)
    verify.usage = (
        "%(prog)s [-h] [--gpus N] [--ddp] [--steps K] [--format text|json] (SCRIPT | -m MODULE) [ARGS]"
    )

    rules = command("rules", "list the findings, or explain one or an error", _RULES_EXAMPLES)
    rules.add_argument("text", nargs="*", metavar="TEXT", help="a finding's name, or the text of an error")

    command("demo", "train a faulty model under stock torch, and then under ddpfix")
    return root


def _size(text: str) -> int:
    try:
        return bytes_in(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a size, such as 8GB or 512MiB, but got {text!r}"
        ) from None


def _add_script(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    # One argument, since argparse would drop a `--` that follows a positional of its own.
    command.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what to run")


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of steps, 1 or more, but got {text!r}")
    return int(text)


def _gpu_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of GPUs, 1 or more, but got {text!r}")
    return int(text)
