"""Tells a model's own code, which is inspected in full, from the libraries that it calls.

Code is the model's own unless it is torch's, Python's, a framework's, or part of an installed package that
defines none of the modules seen so far. So installing a model's package changes nothing.
"""

import os
import sys
from collections.abc import Iterable
from functools import cache
from types import ModuleType

from ..integrations import INTEGRATIONS
from ..reporting.locations import installed_package, is_torch_or_stdlib

_FRAMEWORKS = frozenset(package for integration in INTEGRATIONS for package in integration.packages)
_model_packages: set[str] = set()  # it only grows


def claim_packages_of(classes: Iterable[type]) -> None:
    """Say that these are the classes of a model's modules."""
    bases = {base for kind in set(classes) for base in kind.__mro__}
    _model_packages.update(filter(None, (installed_package(file_of(base)) for base in bases)))


def file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def is_users_file(file: str) -> bool:
    if is_torch_or_stdlib(file) or _is_a_frameworks(file):
        return False
    package = installed_package(file)
    return package is None or package in _model_packages


def is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    if file is None:  # a notebook's own, or one that the script made
        return module.__name__ == "__main__" or module.__name__ not in sys.modules
    return is_users_file(file)


@cache
def _is_a_frameworks(file: str) -> bool:
    """Wherever the framework is installed. It is imported already if any of its code is asked about."""
    folders = (folder for name in _FRAMEWORKS for folder in getattr(sys.modules.get(name), "__path__", ()))
    return any(file.startswith(folder + os.sep) for folder in folders)
