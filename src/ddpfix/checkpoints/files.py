"""A file of a checkpoint, and what its first bytes say it is."""

import enum
import re
from dataclasses import dataclass
from pathlib import Path

from ..reporting.findings import printable

HEAD_SIZE = 512


class Format(enum.Enum):
    """The kinds of file that can be read. A file's first bytes decide its kind, and its name never does."""

    TORCH_ZIP = enum.auto()
    TORCH_PRE_ZIP = enum.auto()
    SAFETENSORS = enum.auto()
    GZIP = enum.auto()
    TAR = enum.auto()
    JSON = enum.auto()


@dataclass(frozen=True)
class File:
    """A file or folder. One that was unpacked keeps the name by which the user knows it."""

    path: Path
    name: str

    def child(self, name: str) -> "File":
        return File(self.path / name, str(Path(self.name, name)))

    def sibling(self, name: str) -> "File":
        return File(self.path.parent / name, str(Path(self.name).parent / name))

    def error(self, *causes: str) -> ValueError:
        lines = [f"Cannot load {self.name}: {causes[0]}", *causes[1:], "The model is unchanged."]
        return ValueError("\n".join(map(printable, lines)))

    def damaged(self, detail: object) -> ValueError:
        first_line = str(detail).partition("\n")[0] or type(detail).__name__
        return self.error(f"it is cut off or damaged ({first_line}). Copy or download it again.")

    def head(self) -> bytes:
        with self.path.open("rb") as stream:
            return stream.read(HEAD_SIZE)

    def format(self) -> Format:
        head = self.head()
        found = format_of(head)
        if found is None:
            raise self.error(_why_unreadable(head))
        return found


_PRE_ZIP_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")


def format_of(head: bytes) -> Format | None:
    # First, since its header's length can spell the signature of any other format.
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if head.startswith(b"PK\x03\x04"):
        return Format.TORCH_ZIP
    if head.startswith(b"\x80") and _PRE_ZIP_MAGIC in head[:32]:
        return Format.TORCH_PRE_ZIP
    if head.startswith(b"\x1f\x8b"):
        return Format.GZIP
    if head[257:262] == b"ustar":
        return Format.TAR
    if _JSON_OBJECT.match(head):
        return Format.JSON
    return None


def _why_unreadable(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty. Copy or download it again."
    if text.startswith(b"version ") and b"git-lfs" in text:
        return "it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if text.startswith(b"<"):
        return "it is a web page, not the weights. Download the file itself, not the page that shows it."
    if head.startswith(b"\x89HDF"):
        return "it is an HDF5 file, as TensorFlow writes. Use the model's PyTorch weights."
    if len(head) < 16:
        return f"it is cut off after {len(head)} bytes. Copy or download it again."
    if head.startswith(b"\x80"):
        return "it is a bare pickle, and reading it could run code. Save the weights with torch.save."
    return "it is not a torch or safetensors file, a shard index or a .tar.gz archive."
