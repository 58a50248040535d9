"""The private names of torch's state dicts, and of the code that loads them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

# The last part of the key under which a module's `get_extra_state()` is saved.
EXTRA_STATE = "_extra_state"
# The name under which a pickle refers to `torch.Generator`.
PICKLED_GENERATOR = "torch._C.Generator"
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


def with_versions_of(state: Mapping[str, Any], values: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """`values` as a state dict with the module versions of `state`, so that torch converts none of it."""
    versioned = OrderedDict(values)
    vars(versioned)["_metadata"] = getattr(state, "_metadata", None)
    return versioned


def loading_functions(module: nn.Module) -> list[Callable[..., Any]]:
    """The methods and hooks that `load_state_dict` may run for this module, without its children."""
    kind = type(module)
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    methods = [getattr(kind, name) for name in _LOADING_METHODS]
    return [*methods, *(getattr(hook, "hook", hook) for hook in hooks)]  # torch wraps pre-hooks
