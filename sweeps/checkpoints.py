"""Saves every architecture with `save_pretrained`, and loads it into a new model with `load_checkpoint`."""

from . import environment  # noqa: F401

# isort: split
import argparse
import fnmatch
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

import ddpfix

from .processes import Failure, in_processes
from .subject import Excluded, Subject
from .transformers_models.catalogue import subjects

RIGHT, CONVERTED, EXCLUDED = "right", "right, with keys converted", "excluded"
LOST, FAILED = "from_pretrained cannot either", "FAILED"
_LIMIT = 300  # seconds for one architecture
_NOISE = torch.Generator().manual_seed(1)  # of its own, since each build seeds the global one


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.checkpoints", description=__doc__)
    parser.add_argument("names", nargs="*", help="names or shell patterns (default: all)")
    patterns = parser.parse_args().names or ["*"]
    known = {subject.name: subject for subject in subjects()}
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(known, pattern)]:
        parser.error(f"nothing matches {', '.join(unknown)}.")
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    _judge(known["bert"])  # imports what all the forks need

    names_by_verdict = defaultdict(list)
    for name in dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(known, pattern)):
        (result,) = in_processes(lambda _, name=name: _judge(known[name]), 1, _LIMIT)
        verdict, detail = (FAILED, result.message) if isinstance(result, Failure) else result
        names_by_verdict[verdict].append(name)
        print(f"{name}: {verdict}", detail, flush=True)
    print()
    for verdict, names in names_by_verdict.items():
        print(f"{len(names):4} {verdict}", "" if verdict in (RIGHT, CONVERTED) else f"({', '.join(names)})")
    return int(FAILED in names_by_verdict or not names_by_verdict.keys() & {RIGHT, CONVERTED})


def _judge(subject: Subject) -> tuple[str, str]:
    """The verdict and its reason. The new model must end with exactly the saved model's state."""
    try:
        saved: Any = subject.build()[0]
        model = subject.build()[0]
    except Excluded as reason:
        return EXCLUDED, str(reason)
    _randomize(saved)
    _randomize(model)
    with tempfile.TemporaryDirectory() as folder:
        try:
            saved.save_pretrained(folder, max_shard_size="40KB")
        except Exception as error:
            return EXCLUDED, f"save_pretrained fails: {Failure.of(error).message}"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "ddpfix")
                loaded = ddpfix.load_checkpoint(model, folder)
        except ValueError as error:
            if _from_pretrained_fails(saved, folder):
                return LOST, f"and ddpfix refuses: {Failure.of(error).message}"
            raise
    if differing := _differing(model, saved):
        return FAILED, f"silently wrong in {len(differing)} tensors, such as {differing[0]}"
    return CONVERTED if loaded.renamed else RIGHT, ""


def _randomize(model: Any) -> None:
    """New models agree in norms and biases, which would hide one that is skipped or swapped."""
    computed = model._keys_to_ignore_on_save or ()
    with torch.no_grad():
        for key, entry in model.state_dict().items():
            if entry.is_floating_point() and key not in computed:
                entry.copy_(torch.randn(entry.shape, generator=_NOISE))


def _from_pretrained_fails(saved: Any, folder: str) -> bool:
    try:
        return bool(_differing(type(saved).from_pretrained(folder, config=saved.config), saved))
    except Exception:
        return True


def _differing(model: nn.Module, saved: nn.Module) -> list[str]:
    state = model.state_dict()
    return [key for key, entry in saved.state_dict().items() if not torch.equal(entry, state[key])]


if __name__ == "__main__":
    sys.exit(main())
