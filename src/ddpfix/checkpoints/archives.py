"""Unpack tar and gzip files into a scratch folder, and nowhere else."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO, cast

from .files import HEAD_SIZE, File, Format, format_of


def stays_inside(name: str) -> bool:
    """Whether a path from a file stays in its folder, on any system."""
    path = PureWindowsPath(name)  # knows both kinds of slash, and drives
    return not path.anchor and ".." not in path.parts


def unpack(archive: File, scratch: Path) -> File:
    """The folder that a tar file holds, or the one file that was compressed."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    is_compressed = archive.format() is Format.GZIP
    try:
        with gzip.open(archive.path) if is_compressed else archive.path.open("rb") as opened:
            stream = cast(IO[bytes], opened)
            is_tar = format_of(stream.read(HEAD_SIZE)) is Format.TAR
            stream.seek(0)
            if not is_tar:
                _write(stream, folder / "weights")
                return File(folder / "weights", archive.name)
            _extract(archive, stream, folder)
            while stream.read(1 << 20):  # gzip compares its checksum at the very end
                pass
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise archive.damaged(error) from None
    return File(folder, archive.name)


def _extract(archive: File, stream: IO[bytes], folder: Path) -> None:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if not stays_inside(member.name):
                raise archive.error(f"its member {member.name!r} points outside the archive.")
            # Links and devices are never made, so no later member can be written through one.
            if member.isfile() and (content := tar.extractfile(member)):
                _write(content, folder / member.name)


def _write(content: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as written:
        shutil.copyfileobj(content, written, 1 << 20)
