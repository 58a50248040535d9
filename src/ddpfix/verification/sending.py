"""The user's functions as bytes, with the lambdas, notebook cells and tensors that they use."""

import io
import marshal
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from ..reporting.locations import is_installed, is_torch_or_stdlib


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, except that code keeps its file name, which the user's tracebacks need."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(build: object, step: object) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    whole = [module for module in _modules_without_import() if module.__name__ not in registered]
    for module in whole:
        cloudpickle.register_pickle_by_value(module)
    written = io.BytesIO()
    try:
        _Pickler(written).dump((build, step))  # together, so that what they share stays shared
        return written.getvalue()
    except Exception as error:
        raise TypeError(
            f"build and step run in other processes, but they use something that cannot be sent there "
            f"({error}). Make that object inside them."
        ) from error
    finally:
        for module in whole:
            cloudpickle.unregister_pickle_by_value(module)


def _modules_without_import() -> list[ModuleType]:
    """The user's modules that were loaded from a path, as pytest may do, and that no name would find."""
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not file or module.__name__ != name or is_installed(file) or is_torch_or_stdlib(file):
            continue
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        if not any(finder.find_spec(name.partition(".")[0], None) for finder in finders):
            found.append(module)
    return found
