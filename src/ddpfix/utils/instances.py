"""Finds the objects of a class, where nothing else leads to them."""

import gc
from typing import TypeVar

Instance = TypeVar("Instance")


def instances_of(base: type[Instance]) -> list[Instance]:
    """Every instance refers to its class. The search reads all objects, so it takes milliseconds."""
    classes = [base]
    for kind in classes:
        classes += type.__subclasses__(kind)
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), base)]
