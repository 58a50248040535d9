"""`save`: one rank writes the file, and no rank sees half of it."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

import torch

from .peers import Peers, is_alone


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """`torch.save` for a script that every rank runs. Call it on every rank, with the same path.

    The first rank writes its `obj` to a temporary name and renames that. All return when the file is whole.
    A failure raises on every rank, and keeps the old file.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"ddpfix.save takes a file's path, but `path` is a {type(path).__name__}.")
    if is_alone():
        _write(obj, path)
        return
    peers = Peers("save")
    paths = peers.all_gather(os.path.normpath(path), "the path")
    for rank, other in enumerate(paths):
        if other != paths[0]:
            raise RuntimeError(
                f"ddpfix: the ranks gave different paths to {peers.where}: {paths[0]!r} on rank 0, and "
                f"{other!r} on rank {rank}. Use one path, such as ddpfix.gather([path])[0]. For a file of "
                "each rank's own, use torch.save."
            )
    try:
        if peers.rank == 0:
            _write(obj, path)
    except Exception as error:
        peers.all_gather((getattr(error, "errno", None), f"{type(error).__name__}: {error}"), "the failure")
        raise
    if (failure := peers.all_gather(None, "the file is whole")[0]) is not None:
        code, text = failure
        message = f"{peers.where}: rank 0 could not write {paths[0]!r}. {text}"
        # With its number an OSError becomes the same subclass, so one `except` clause serves all ranks.
        raise RuntimeError(message) if code is None else OSError(code, message)


def _write(obj: object, path: str | os.PathLike[str]) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("wb") as file:
            torch.save(obj, file)
        return
    temporary = target.with_name(f".ddpfix-{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            torch.save(obj, file)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == str(temporary):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
