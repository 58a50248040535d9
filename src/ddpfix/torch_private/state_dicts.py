"""The private names of torch's state dicts, and of the code that loads them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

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


def pickled_module_parts(state: object) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The tensors and the children in a module's pickled state. Both are empty for any other value."""
    parameters, buffers, children = (
        part if isinstance(state, dict) and isinstance(part := state.get(name), dict) else {}
        for name in ("_parameters", "_buffers", "_modules")
    )
    return {name: each for name, each in (parameters | buffers).items() if isinstance(each, Tensor)}, children


def is_weight_norm(module: nn.Module | None) -> bool:
    """Whether this holds the magnitude and direction of `parametrizations.weight_norm`."""
    return isinstance(module, nn.utils.parametrize.ParametrizationList) and isinstance(
        module[0], nn.utils.parametrizations._WeightNorm
    )


def loading_functions(module: nn.Module) -> list[Callable[..., Any]]:
    """The methods and hooks that `load_state_dict` may run for this module, without its children."""
    kind = type(module)
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    methods = [getattr(kind, name) for name in _LOADING_METHODS]
    return [*methods, *(getattr(hook, "hook", hook) for hook in hooks)]  # torch wraps pre-hooks
