"""From `train.py:build_model` to a model and its example."""

import contextlib
import difflib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from .terminal import CommandError

_FORMS = "a model, a class, or a function that returns the model or (model, example)"


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turn what the user's code raises in the block into a CommandError that says what was being done."""
    try:
        yield
    except (CommandError, KeyboardInterrupt):
        raise
    except SystemExit as error:
        raise CommandError(
            f"{doing} ended the program with status {error.code!r}. "
            'Keep argument parsing and training under `if __name__ == "__main__":`.'
        ) from error
    except BaseException as error:
        raise CommandError(f"{doing} raised the {type(error).__name__} above.") from error


def load_target(target: str) -> tuple[nn.Module, Any]:
    place, colon, name = target.rpartition(":")
    if not (colon and place and name) or os.path.exists(target):
        example = f"{target.strip(':') or 'train.py'}:build_model"
        raise CommandError(f"expected FILE.py:NAME or MODULE:NAME, as in {example}. NAME is {_FORMS}.")
    sys.argv = [place]  # a script that parses its arguments on import must not get ours
    sys.path.insert(0, os.getcwd())
    is_file = place.endswith(".py") or "/" in place or os.sep in place or os.path.isfile(place)
    value = _attribute(_import_file(place) if is_file else _import_module(place), place, name)
    verb = "is"
    if callable(value) and not isinstance(value, nn.Module):
        value, verb = _call(value, target), "returned"
    match value:
        case nn.Module():
            return value, None
        case (nn.Module() as model, example):
            return model, example
    raise CommandError(f"{target} {verb} a {type(value).__name__}. It has to be {_FORMS}.")


def _import_file(place: str) -> ModuleType:
    file = Path(os.path.abspath(os.path.expanduser(place)))
    if not file.is_file():
        raise CommandError(f"there is no file {place}.")
    folder = file.parent
    package: list[str] = []
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():  # for relative imports
        folder, package = folder.parent, [folder.name, *package]
    sys.path[:0] = [str(file.parent), str(folder)]
    name = ".".join([*package, file.stem.replace(".", "_")])
    with users_code(f"importing {place}"):
        if package and file.stem.isidentifier() and file.suffix == ".py" and package[0] not in sys.modules:
            sys.path.insert(0, str(folder))
            return importlib.import_module(name.removesuffix(".__init__"))
        while name in sys.modules:  # a file named like a module in use, such as code.py
            name += "_"
        loader = SourceFileLoader(name, str(file))
        spec = spec_from_loader(name, loader)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module


def _import_module(place: str) -> ModuleType:
    with users_code(f"importing {place}"):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise  # the module is there, and one of its own imports is not
            raise CommandError(f"there is no module {error.name}. For a file, write FILE.py:NAME.") from None


def _attribute(module: ModuleType, place: str, name: str) -> Any:
    value: Any = module
    for part in name.split("."):
        with users_code(f"reading {place}:{name}"):
            if not hasattr(value, part):
                raise CommandError(f"{place} has no name {name!r}.{_suggestion(value, part)}")
            value = getattr(value, part)
    return value


def _suggestion(owner: object, name: str) -> str:
    if nearest := difflib.get_close_matches(name, dir(owner), n=1):
        return f" Did you mean {nearest[0]}?"
    own = [
        key
        for key, value in getattr(owner, "__dict__", {}).items()
        if not key.startswith("_")
        and (
            isinstance(value, nn.Module) or getattr(value, "__module__", "") == getattr(owner, "__name__", 0)
        )
    ]
    return f" It defines {', '.join(own[:10])}." if own else ""


def _call(builder: Callable[[], object], target: str) -> object:
    try:
        inspect.signature(builder).bind()
    except TypeError as error:
        raise CommandError(
            f"{target} cannot be called without arguments ({error}). "
            "Name a function that takes none and returns the model."
        ) from None
    except ValueError:  # no signature to be had
        pass
    with users_code(f"{target}()"):
        return builder()
