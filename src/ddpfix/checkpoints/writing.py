"""Put checked weights into the model, and take them out again if its own loading code fails."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

_EXTRA_STATE = "_extra_state"


def write(model: nn.Module, state: Mapping[str, Any], values: Mapping[str, Any], scratch: Path) -> None:
    """`state` is the model's own state dict, holding its very tensors."""
    incoming: Any = OrderedDict(values)
    incoming._metadata = getattr(state, "_metadata", None)  # the keys are already in today's layout
    if not any(map(_has_own_loading_code, model.modules())):
        model.load_state_dict(incoming, strict=False)
        return

    tensors = {key: slot for key, slot in state.items() if _holds_values(slot) and _EXTRA_STATE not in key}
    extras = {key: copy.deepcopy(slot) for key, slot in state.items() if key.endswith(_EXTRA_STATE)}
    backup = scratch / "before"  # on disk, since memory already holds the new weights
    torch.save(tensors, backup)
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


def _holds_values(slot: Any) -> bool:
    return isinstance(slot, torch.Tensor) and not nn.parameter.is_lazy(slot)


def _has_own_loading_code(module: nn.Module) -> bool:
    kind = type(module)
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    functions = [kind.load_state_dict, kind._load_from_state_dict, kind.set_extra_state]
    functions += [getattr(hook, "hook", hook) for hook in hooks]
    homes = (getattr(function, "__module__", None) or "" for function in functions)
    return not all(home.startswith(("torch.nn.modules.", "ddpfix.")) for home in homes)
