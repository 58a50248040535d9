"""`load_checkpoint`."""

import os
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from .files import File
from .locating import locate
from .matching import ModelEntries
from .nesting import weights_within
from .planning import listed, plan
from .reading import read
from .writing import write


@dataclass(frozen=True)
class Loaded:
    """What `load_checkpoint` returns: how the checkpoint's keys differed from the model's."""

    renamed: dict[str, str]  # the file's key -> the model's
    extra: tuple[str, ...]  # the file's keys that were not used
    missing: tuple[str, ...]  # the model's keys that kept their values, with strict=False


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> Loaded:
    """Load a file, folder or archive of weights into `model`, whatever wrapper or version saved them.

    It loads everything or, with an error that names the file and the cause, nothing. No code from the
    file is run. With `strict=False`, weights that the file lacks keep their values, and so does a head
    that it has in another shape.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. "
            "Build the model, then call load_checkpoint(model, path)."
        )
    given = _existing(path)
    entries = ModelEntries(model)
    with tempfile.TemporaryDirectory(prefix="ddpfix-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        located = locate(given, scratch)
        weights = read(located, scratch, partial(weights_within, entries=entries))
        chosen = plan(entries, weights, located.file, strict=strict)
        if chosen.reshaped:
            warnings.warn(
                f"ddpfix: {located.file.name} has another shape for {listed(chosen.reshaped)}. "
                "They keep their present values, as a new head.",
                stacklevel=2,
            )
        write(model, entries.state, {key: weights[name] for key, name in chosen.sources.items()}, scratch)
    used = set(chosen.sources.values())
    return Loaded(chosen.renamed, tuple(name for name in weights if name not in used), tuple(chosen.missing))


def _existing(path: str | os.PathLike[str]) -> File:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must name a file or a folder, and cannot be a {type(path).__name__}. "
            "For a state dict in memory, call model.load_state_dict."
        )
    name = os.fsdecode(path)
    expanded = os.path.expanduser(name)
    if not os.path.exists(expanded):
        raise FileNotFoundError(
            f"Cannot load {name!r}: there is no such file or folder. "
            "For a model on the Hub, pass huggingface_hub.snapshot_download(name)."
        )
    return File(Path(expanded), name)
