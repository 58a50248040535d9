"""Read weights onto the CPU, holding no more of a file in memory than its weights."""

import itertools
import pickletools
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .archives import Scratch
from .files import File, Format
from .locating import Located
from .unpickling import unpickle

Weights = Mapping[str, Any]
Chooser = Callable[[Any, File], Weights]  # finds the weights in all that a file holds


def read(located: Located, scratch: Scratch, choose: Chooser) -> Weights:
    if located.shards is None:
        return _read_file(located.file, scratch, choose)
    weights = {}
    for shard, keys in located.shards.items():
        held = _read_file(shard, scratch, lambda content, _: content if isinstance(content, Mapping) else {})
        for key in keys:
            if key not in held:
                raise shard.error(f"it lacks {key}, which {located.file.path.name} says it holds.")
            weights[key] = held[key]
    return weights


def _read_file(file: File, scratch: Scratch, choose: Chooser) -> Weights:
    match file.format():
        case Format.SAFETENSORS:
            return _read_safetensors(file)
        case Format.TORCH_ZIP:
            return choose(_read_zip(file, scratch), file)
        case Format.TORCH_PRE_ZIP:
            return _read_pre_zip(file, choose)
    raise file.error("a shard has to be a torch or safetensors file.")


def _read_safetensors(file: File) -> Weights:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        message = f"Cannot load {file.name}: it is a safetensors file. Run `pip install safetensors`."
        raise ImportError(message) from None
    try:
        with safe_open(str(file.path), framework="pt", device="cpu") as opened:
            weights = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118 (not a dict)
            metadata = opened.metadata() or {}
    except SafetensorError as error:
        raise file.damaged(error) from None
    # safetensors.torch.save_model notes which name it kept for each tied one that it dropped.
    return {dropped: weights[kept] for dropped, kept in metadata.items() if kept in weights} | weights


def _read_zip(file: File, scratch: Scratch) -> Any:
    try:
        with zipfile.ZipFile(file.path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError):
        raise file.damaged("the list of contents at its end is missing") from None
    # torch unpacks a record into memory of the size stated here, and fails if it holds more.
    size = sum(member.file_size for member in members)
    if size > file.path.stat().st_size:
        scratch.reserve(file, size)
    records = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in records:
        raise file.error(
            "it is a TorchScript program, and ddpfix runs no code from a file.",
            "If you trust it, save torch.jit.load(path).state_dict() and load that.",
        )
    if "data.pkl" not in records:
        raise file.error("it is a zip archive that torch.save did not write. Unpack it first.")
    # With mmap an optimizer's state is never read. A compressed file must not be mapped: torch would
    # take the compressed bytes for the tensor's values.
    can_map = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    path = file.path
    if path.name.endswith(".safetensors"):  # torch.load would choose its reader by this suffix
        path = Path(tempfile.mkdtemp(dir=scratch.folder), "weights")
        path.symlink_to(file.path.resolve())
    return unpickle(file, lambda: torch.load(str(path), "cpu", weights_only=True, mmap=can_map))


def _read_pre_zip(file: File, choose: Chooser) -> Weights:
    """This format cannot be mapped. So load it once without data, then with the weights' data only."""
    _check_pickles_are_whole(file)
    skipped: list[torch.UntypedStorage] = []

    def load(wanted: set[int]) -> Any:
        skipped.clear()
        numbers = itertools.count()

        def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
            if next(numbers) in wanted:
                return storage
            skipped.append(torch.UntypedStorage(storage.nbytes(), device="meta"))
            return skipped[-1]

        with file.path.open("rb") as stream:
            return torch.load(stream, place, weights_only=True)  # type: ignore[arg-type]

    outline = choose(unpickle(file, lambda: load(set())), file)
    tensors = [value for value in outline.values() if isinstance(value, torch.Tensor)]
    if len(tensors) < len(outline) or any(tensor.layout != torch.strided for tensor in tensors):
        wanted = set(range(len(skipped)))
    else:
        # torch gives one Python object for each storage, for as long as somebody holds it.
        used = {id(tensor.untyped_storage()) for tensor in tensors}
        wanted = {number for number, storage in enumerate(skipped) if id(storage) in used}
    return choose(unpickle(file, lambda: load(wanted)), file)


def _check_pickles_are_whole(file: File) -> None:
    """Five pickles come before the data. If one is truncated, torch wrongly reports it as unsafe."""
    with file.path.open("rb") as stream:
        try:
            for _ in range(5):
                for _ in pickletools.genops(stream):
                    pass
        except ValueError as error:
            raise file.damaged(error) from None
