"""The files that a script writes: who writes them, and keeping one run from resuming from another's."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...reporting import calling_line
from ...reporting.locations import is_installed
from ..repeatable import replace
from .events import FOLDER_VARIABLE, FileWritten, send


def record_writes() -> None:
    sys.addaudithook(_audit)
    replace(torch, "save", _save)  # given a name, it opens the file in C++


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        _record(args[0], is_truncated=bool(args[2] & os.O_TRUNC))
    elif event == "os.mkdir":
        _record(args[0])
    elif event in ("os.rename", "os.remove", "shutil.rmtree"):
        _record(args[0], is_removed=True)
        if event == "os.rename":
            _record(args[1])


def _save(save: Callable[..., None], obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    _record(f, is_truncated=True)
    save(obj, f, *args, **kwargs)


def _record(file: object, *, is_truncated: bool = False, is_removed: bool = False) -> None:
    if not isinstance(file, str | bytes | os.PathLike):
        return
    path = os.path.abspath(os.fsdecode(file))
    if path.startswith(os.environ[FOLDER_VARIABLE]) or "__pycache__" in path or path.endswith(".lock"):
        return
    is_new = not os.path.lexists(path)
    if not is_new if is_removed else is_new or os.path.isfile(path):  # and not a device such as /dev/null
        send(FileWritten(path, is_new, is_truncated, calling_line(), is_removed))


class FilesSetAside:
    """Moves the files that the script's own code has made out of the way of its next run.

    Nothing that was there before the command is touched. `put_back` leaves the last version of each.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, Path | None] = {}  # None for a directory

    def add(self, writes: Sequence[FileWritten]) -> None:
        # What a library makes is mostly a cache, which may have taken long to download.
        own = [each for each in writes if each.line and not is_installed(each.line.file)]
        if {each.path for each in own if each.is_removed} - {each.path for each in writes if each.is_new}:
            return  # it has renamed or removed an older file, so what it made may be the only copy
        for path in sorted(
            {each.path for each in own if each.is_new}, reverse=True
        ):  # a directory after its files
            if os.path.isfile(path):
                place = self._places.setdefault(path, self._folder / f"set-aside-{len(self._places)}")
                shutil.move(path, str(place))
            else:
                with contextlib.suppress(OSError):  # it is gone, or not empty
                    os.rmdir(path)
                    self._places[path] = None

    def put_back(self) -> None:
        for path, place in self._places.items():
            os.makedirs(path if place is None else os.path.dirname(path), exist_ok=True)
            if place is not None and not os.path.lexists(path):
                shutil.move(place, path)
