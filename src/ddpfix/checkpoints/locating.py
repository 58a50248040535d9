"""From the path that the user gave to the files that hold the weights."""

import json
import re
from importlib.util import find_spec
from typing import NamedTuple

from .archives import Scratch, stays_inside, unpack
from .files import File, Format, format_of

# In the order in which transformers looks for them.
_SAFETENSORS_NAMES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.")
_WEIGHT_FORMATS = (Format.SAFETENSORS, Format.TORCH_ZIP, Format.TORCH_PRE_ZIP)
_WEIGHT_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")
_MAX_NESTING = 8


class Located(NamedTuple):
    """One file of weights, or an index with the keys that it expects in each shard."""

    file: File
    shards: dict[File, list[str]] | None = None


def locate(file: File, scratch: Scratch) -> Located:
    for _ in range(_MAX_NESTING):
        if file.path.is_dir():
            file = _choice_in(file)
        elif file.format() in (Format.GZIP, Format.TAR):
            file = unpack(file, scratch)
        elif file.format() is Format.JSON:
            return Located(file, _shards_of(file))
        else:
            return Located(file)
    raise file.error("folders and archives are nested too deep. Pass the file of weights itself.")


def _choice_in(folder: File) -> File:
    """The weights or the index in a folder, or else its only subfolder."""
    names = _SAFETENSORS_NAMES + _PICKLE_NAMES
    for name in names if find_spec("safetensors") else _PICKLE_NAMES + _SAFETENSORS_NAMES:
        if (folder.path / name).is_file():
            return folder.child(name)
    entries = [path for path in sorted(folder.path.iterdir()) if not path.name.startswith(".")]
    files = [folder.child(path.name) for path in entries if path.is_file()]
    choices = (
        [file for file in files if re.search(r"\.index(\.\w+)?\.json$", file.path.name)]
        or [file for file in files if _may_hold_weights(file)]
        or [folder.child(path.name) for path in entries if path.is_dir()]
    )
    if not choices:
        raise folder.error(f"it holds no weights. Expected one of {', '.join(names)}.")
    if any(re.search(r"-\d+-of-\d+\.", choice.path.name) for choice in choices):
        raise folder.error("it holds shards, but their index (*.index.json) is missing.")
    if len(choices) > 1:
        listed = ", ".join(choice.path.name for choice in choices[:8])
        raise folder.error(f"it holds several candidates ({listed}). Pass the one that you want.")
    return choices[0]


def _may_hold_weights(file: File) -> bool:
    if _TRAINING_STATE.match(file.path.name):
        return False
    # By name too, so that a damaged file gets its own error.
    return file.path.suffix in _WEIGHT_SUFFIXES or format_of(file.head()) in _WEIGHT_FORMATS


def _shards_of(index: File) -> dict[File, list[str]]:
    try:
        weight_map = json.loads(index.path.read_bytes()).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise index.error(f"it is cut off or is not valid JSON ({error}).") from None
    if not isinstance(weight_map, dict) or not weight_map:
        raise index.error('it is JSON without a "weight_map", so not a shard index. Pass its folder.')
    keys_by_name: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or not stays_inside(name):
            raise index.error(f"it puts {key} in {name!r}, which is not a file in its folder.")
        keys_by_name.setdefault(name, []).append(key)
    shards = {index.sibling(name): keys for name, keys in keys_by_name.items()}
    if absent := [shard.name for shard in shards if not shard.path.is_file()]:
        raise index.error(f"these shards are missing: {', '.join(absent)}.")
    return shards
