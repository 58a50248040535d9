"""Put checked weights into the model, and take them out again if its own loading code fails."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..torch_private.state_dicts import EXTRA_STATE, loading_functions, with_versions_of


def write(model: nn.Module, state: Mapping[str, Any], values: Mapping[str, Any], scratch: Path) -> None:
    """Load `values` into the model, all or none. `state` is its state dict, with the tensors themselves."""
    incoming = with_versions_of(state, values)  # the keys are already in the model's layout
    if not any(map(_has_own_loading_code, model.modules())):
        model.load_state_dict(incoming, strict=False)
        return

    tensors = {key: entry for key, entry in state.items() if _holds_values(entry) and EXTRA_STATE not in key}
    extras = {key: copy.deepcopy(entry) for key, entry in state.items() if key.endswith(EXTRA_STATE)}
    backup = scratch / "before"  # on disk, since memory already holds the new weights
    with backup.open("wb") as stream:  # given a path, torch would not say that the disk is full
        torch.save(tensors, stream)
    try:
        model.load_state_dict(incoming, strict=False)
    except BaseException:
        before = torch.load(str(backup), "cpu", weights_only=False, mmap=True)
        with torch.no_grad():
            for key, tensor in tensors.items():
                tensor.copy_(before[key])
        for key, extra in extras.items():
            model.get_submodule(key.rpartition(".")[0]).set_extra_state(extra)
        raise


def _holds_values(entry: object) -> bool:
    return isinstance(entry, torch.Tensor) and not nn.parameter.is_lazy(entry)


def _has_own_loading_code(module: nn.Module) -> bool:
    homes = (getattr(function, "__module__", None) or "" for function in loading_functions(module))
    return not all(home.startswith(("torch.nn.modules.", "ddpfix.")) for home in homes)
