"""Moving a call's tensors to a GPU copies the containers that hold them, and forward may write to those."""

from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

from ..utils.compiling import uncompiled
from ..utils.trees import parts_of


class MovedArguments:
    """Pairs the caller's containers with their copies, from before forward until `write_back`."""

    def __init__(self, given: object, moved: object) -> None:
        self._pairs: list[tuple[Any, Any, dict[Any, Any]]] = []  # with the copy's parts before forward
        pending, seen = [(given, moved)], set()
        for original, copy in pending:
            if original is copy or id(copy) in seen:
                continue
            seen.add(id(copy))
            own, before = parts_of(original), parts_of(copy)
            if own is not None and before is not None and own.keys() == before.keys():
                self._pairs.append((original, copy, before))
                pending += [(own[key], before[key]) for key in own]

    @uncompiled
    def write_back(self) -> None:
        """Repeat on the caller's containers what forward did to the copies. Their other parts stay."""
        for original, copy, before in self._pairs:
            after = parts_of(copy) or {}
            written = {
                key: part for key, part in after.items() if key not in before or before[key] is not part
            }
            removed = before.keys() - after.keys()
            if not written and not removed:
                continue
            if isinstance(original, MutableSequence):
                parts = [written[key] if key in written else original[key] for key in after]
                original.clear()
                original.extend(parts)
            elif isinstance(original, MutableMapping):
                for key in removed:
                    original.pop(key, None)
                for key, part in written.items():
                    original[key] = part
            elif not isinstance(original, Mapping):  # a record, whose own __setattr__ has run on the copy
                for key in removed:
                    object.__delattr__(original, key.name)
                for key, part in written.items():
                    object.__setattr__(original, key.name, part)
