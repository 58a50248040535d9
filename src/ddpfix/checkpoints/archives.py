"""Unpack tar and gzip files into a scratch folder, and nowhere else, up to a limit."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePath, PureWindowsPath
from typing import IO, cast

from .files import HEAD_SIZE, File, Format, format_of

# An archive is refused if it unpacks to more than both of these.
MAX_BYTES = 10**9
MAX_RATIO = 100
_BLOCK = 4096  # what a file or folder takes on disk, even if it is empty
_CHUNK = 1 << 20


class Scratch:
    """The temporary folder of one load, and the count of what has been unpacked for it.

    Bytes are counted before they are written. The limit grows only with the user's own files, so the
    archives inside an archive share its limit.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._packed: dict[Path, int] = {}
        self._unpacked = 0

    def room(self, archive: File) -> int:
        """How many more bytes may be unpacked."""
        if not archive.path.is_relative_to(self.folder) and archive.path not in self._packed:
            self._packed[archive.path] = archive.path.stat().st_size
        return max(MAX_BYTES, MAX_RATIO * sum(self._packed.values())) - self._unpacked

    def reserve(self, archive: File, size: int) -> None:
        if size > self.room(archive):
            raise archive.error(
                f"it unpacks to more than {MAX_BYTES / 1e9:g} GB and more than {MAX_RATIO} times its own "
                "size, which is the limit for an archive. Trained weights do not compress that well.",
                "If you trust it, unpack it yourself and pass the result. "
                "For a compressed torch file, open it with torch.load and save it again.",
            )
        self._unpacked += size


class _CountedGzip(gzip.GzipFile):
    """Counts each decompressed byte once, so the limit holds whatever sizes the headers state."""

    def __init__(self, archive: File, scratch: Scratch) -> None:
        super().__init__(archive.path)
        self._archive, self._scratch, self._counted = archive, scratch, 0

    def read(self, size: int | None = -1) -> bytes:
        most = self._scratch.room(self._archive) + max(0, self._counted - self.tell()) + 1
        data = super().read(most if size is None or size < 0 else min(size, most))
        self.count_up_to(self.tell())
        return data

    def count_up_to(self, position: int) -> None:
        if position > self._counted:
            self._scratch.reserve(self._archive, position - self._counted)
            self._counted = position


def stays_inside(name: str) -> bool:
    """Whether a path from a file stays in its folder, on any system."""
    path = PureWindowsPath(name)  # knows both kinds of slash, and drives
    return not path.anchor and ".." not in path.parts


def unpack(archive: File, scratch: Scratch) -> File:
    """The folder that a tar file holds, or the one file that was compressed."""
    folder = Path(tempfile.mkdtemp(dir=scratch.folder))
    is_compressed = archive.format() is Format.GZIP
    try:
        with _CountedGzip(archive, scratch) if is_compressed else archive.path.open("rb") as opened:
            stream = cast(IO[bytes], opened)
            is_tar = format_of(stream.read(HEAD_SIZE)) is Format.TAR
            stream.seek(0)
            if not is_tar:
                _write(stream, folder / "weights")
                return File(folder / "weights", archive.name)
            _extract(archive, stream, folder, scratch)
            while stream.read(_CHUNK):  # gzip compares its checksum at the very end
                pass
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise archive.damaged(error) from None
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise archive.damaged("it uses one name for a file and for a folder") from None
    return File(folder, archive.name)


def _extract(archive: File, stream: IO[bytes], folder: Path, scratch: Scratch) -> None:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if not stays_inside(member.name):
                raise archive.error(f"its member {member.name!r} points outside the archive.")
            if member.size < 0 or tar.offset < member.offset_data:
                raise archive.damaged(f"its member {member.name!r} has a negative size")
            # tarfile yields exactly the stated size, with the holes of a sparse member filled in.
            size = member.size + _BLOCK * len(PurePath(member.name).parts)
            if isinstance(stream, _CountedGzip):
                stream.count_up_to(tar.offset)
                size -= min(member.size, tar.offset - member.offset_data)
            scratch.reserve(archive, size)
            # Links and devices are never made, so no later member can be written through one.
            if member.isfile() and (content := tar.extractfile(member)):
                _write(content, folder / member.name)


def _write(content: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as written:
        shutil.copyfileobj(content, written, _CHUNK)
