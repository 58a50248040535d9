"""torch.load that runs no code from the file, and still opens a training checkpoint.

Such a file holds more than weights: arguments, a NumPy score, a configuration. `weights_only` refuses
their classes. They are not needed, so each is replaced by a stand-in, and is never imported or called.
"""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from ..torch_private.state_dicts import PICKLED_GENERATOR, pickled_module_parts
from .files import File

_DANGEROUS_NAMES = re.compile(
    r"(os|posix|nt|sys|subprocess|runpy|socket|shutil)\.|(builtins|_?io)\.(eval|exec|open|__import__)$"
)
_MARK = "_ddpfix_stand_in"


class _Attributes(dict[str, object]):
    """The `__dict__` of a stand-in, which the safe unpickler updates with the object's state.

    Under the mark it keeps the object's arguments, until the state replaces them. So the state may have any
    type, such as `functools.partial`'s tuple, and none of it can hide a method of the stand-in.
    """

    def update(self, state: object) -> None:  # type: ignore[override]
        self[_MARK] = state


class _MappingStandIn:
    """Replaces most classes. Its instance is a marked, empty mapping, which takes items and any state."""

    def __new__(cls, *arguments: object) -> Any:
        record: OrderedDict[object, object] = OrderedDict()
        record.__dict__ = _Attributes({_MARK: arguments})
        return record


class _ListStandIn:
    """Replaces `deque`. Its instance is a plain list, since the safe unpickler appends only to those."""

    def __new__(cls, *arguments: object) -> Any:
        return []


class _OpaqueStandIn:
    """Replaces a class whose instances may be keys of a dict. It accepts any state, and drops it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    if name.startswith(("numpy.", "random.", "pandas.", PICKLED_GENERATOR)):
        return _OpaqueStandIn
    return _ListStandIn if name == "collections.deque" else _MappingStandIn


def holds_stand_in(value: object) -> bool:
    if isinstance(value, _OpaqueStandIn) or value is _MappingStandIn or hasattr(value, _MARK):
        return True
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return isinstance(parts, list | tuple | set) and any(map(holds_stand_in, parts))


def pickled_module_weights(value: object) -> dict[str, Any]:
    """The tensors of the pickled module that `value` is or holds, by name. Any other value has none."""
    weights: dict[str, Any] = {}
    pending, seen = [("", value)], set()
    for prefix, module in pending:
        if id(module) not in seen:
            seen.add(id(module))
            state = getattr(module, _MARK, None)
            if isinstance(state, tuple):  # torch.compile's wrapper has its module as an argument
                pending += [(prefix, argument) for argument in state]
            tensors, children = pickled_module_parts(state)
            if isinstance(state, dict) and not tensors and not children:  # an object that holds the module
                pending += [(prefix, attribute) for attribute in state.values()]
            weights |= {f"{prefix}{name}": tensor for name, tensor in tensors.items()}
            pending += [(f"{prefix}{name}.", child) for name, child in children.items()]
    return weights


def unpickle(file: File, load: Callable[[], Any]) -> Any:
    """The result of `load`, which must call torch.load with `weights_only=True`."""
    if TorchVersion(str(torch.__version__)) < "2.6":
        raise file.error(
            f"it is a pickle, and torch {torch.__version__} can be made to run code from one, even with "
            "weights_only (CVE-2025-32434). Upgrade to torch 2.6 or later, or use safetensors weights."
        )
    stand_ins: dict[str, type] = {}
    while True:
        allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
        try:
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return load()
        except pickle.UnpicklingError as error:
            name = _refused_name(str(error))
            if name is None or name in stand_ins or _DANGEROUS_NAMES.match(name):
                raise _refusal(file, name, str(error)) from None
            stand_ins[name] = _stand_in(name)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # a truncated file raises many kinds of error, by where it was cut
            if stand_ins and isinstance(error, TypeError | AttributeError | ValueError):
                name = [*stand_ins][-1]
                if stand_ins[name] is _OpaqueStandIn:
                    raise _refusal(file, name, str(error)) from None
                stand_ins[name] = _OpaqueStandIn  # it has to be hashable, as an enum is
                continue
            raise file.damaged(error) from None


def _refused_name(message: str) -> str | None:
    found = re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", message)
    if found is None:
        return None
    return found[1] if "." in found[1] else f"builtins.{found[1]}"


def _refusal(file: File, name: str | None, message: str) -> ValueError:
    if name is not None:
        cause = f"it needs {name} to be run, and ddpfix runs no code from a file."
    elif "Unsupported operand 149" in message:  # FRAME
        cause = "it was saved with pickle protocol 4 or later, which torch cannot read safely."
    elif "persistent_load" in message:
        cause = "it holds a whole pickled module, and ddpfix runs no code from a file."
    else:
        detail = message.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        cause = f"it is damaged, or holds what torch cannot read without running code ({detail})."
    return file.error(
        cause,
        "If you trust it, open it with torch.load(path, weights_only=False) and save the state dict alone, "
        "with torch.save's default pickle protocol.",
    )
