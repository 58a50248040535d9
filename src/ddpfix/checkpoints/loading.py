"""`load_checkpoint`."""

import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from ..reporting.warning import warn
from .archives import Scratch
from .converting import convert
from .files import File
from .locating import locate
from .matching import ModelEntries
from .nesting import weights_within
from .planning import LoadPlan, listed, plan
from .reading import read
from .shortages import naming_shortages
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
    that it has in another shape. If that leaves part of the backbone as it was, there is a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. "
            "Build the model, then call load_checkpoint(model, path)."
        )
    given = _existing(path)
    entries = ModelEntries(model)
    with (
        naming_shortages(given.name),
        tempfile.TemporaryDirectory(prefix="ddpfix-", ignore_cleanup_errors=True) as folder,
    ):
        scratch = Scratch(Path(folder))
        located = locate(given, scratch)
        saved = read(located, scratch, partial(weights_within, entries=entries))
        converted = convert(entries, saved, located.file)
        chosen = plan(entries, converted.weights, located.file, strict=strict)
        _warn_of_kept_values(chosen, located.file)  # before the write, in case warnings are errors
        values = {key: converted.weights[name] for key, name in chosen.sources.items()}
        write(model, entries.state, values, scratch.folder)
    targets: dict[str, str] = {}
    for name, key in chosen.targets.items():
        for origin in converted.saved_as(name):
            targets.setdefault(origin, key)
    renamed = {name: key for name, key in targets.items() if name != key}
    return Loaded(renamed, tuple(name for name in saved if name not in targets), tuple(chosen.missing))


def _warn_of_kept_values(chosen: LoadPlan, file: File) -> None:
    if chosen.reshaped:
        is_head = set(chosen.reshaped).isdisjoint(chosen.backbone)
        warn(
            f"ddpfix: {file.name} has another shape for {listed(chosen.reshaped)}. They keep their present "
            + (
                "values, as a new head."
                if is_head
                else "values. If they are no new head, check the model's configuration."
            )
        )
    if absent := [key for key in chosen.backbone if key not in chosen.reshaped]:
        warn(
            f"ddpfix: {file.name} lacks {len(absent)} keys that seem to be in the model's backbone, and not "
            f"in a new head: {listed(absent)}. They keep their present values, which are random in a new "
            "model. Check the model's class and configuration. If the file is for one part of the model, "
            "pass that part to load_checkpoint."
        )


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
