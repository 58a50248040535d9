"""Finds the methods that could tell a hidden subclass from the plain class. See [Note: Hidden subclasses]."""

import dis
from functools import lru_cache
from itertools import dropwhile, pairwise
from types import CodeType, FunctionType

from ..utils.subclassing import class_member
from .bytecode import names_in, nested
from .reach import layers_of

_OVERRIDABLE = (FunctionType, classmethod, property)
_WITHOUT_EFFECT = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")

Step = tuple[str, object]  # the name of an instruction, and its argument


def methods_needing_plain_class(plain: type, *, is_compiled: bool = False) -> frozenset[str]:
    """The methods and properties that use `type(self)`, or `cls`, with `is`, `id` or `__mro__`.

    torch.compile takes `self.__class__` for `type(self)`, looks a class up in a table by its identity, and
    reads its true `__dict__`. So for compiled code, those uses count too.
    """
    return frozenset(
        name
        for owner in plain.__mro__
        for name, member in vars(owner).items()
        if not name.startswith("__") and type(class_member(plain, name)) in _OVERRIDABLE
        for function in layers_of(member)
        if _examines_own_class(function.__code__, isinstance(member, classmethod), is_compiled)
    )


@lru_cache(4096)
def _examines_own_class(code: CodeType, is_class_method: bool, is_compiled: bool) -> bool:
    if not code.co_argcount or not (is_class_method or names_in(code) & {"type", "__class__"}):
        return False
    first: Step = ("LOAD_FAST", code.co_varnames[0])
    type_of_self: list[Step] = [("LOAD_GLOBAL", "type"), first, ("CALL", 1)]
    spellings = [[first] if is_class_method else type_of_self]
    if is_compiled:
        spellings.append([first, ("LOAD_ATTR", "__class__")])
    for steps in map(_steps, nested(code)):
        for start in range(1, len(steps)):
            for spelling in tuple(spellings):
                end = start + len(spelling)
                if steps[start:end] != spelling:
                    continue
                if _is_examined(steps[start - 1], steps[end:], is_compiled):
                    return True
                if steps[end][0] == "STORE_FAST":  # cls = type(self)
                    spellings.append([("LOAD_FAST", steps[end][1])])
    return False


def _is_examined(before: Step, after: list[Step], is_compiled: bool) -> bool:
    """Judged by the instructions around the one that gives the class."""
    operation, argument = after[0]
    if operation in ("LOAD_ATTR", "LOAD_METHOD"):
        return argument == "__mro__" or (is_compiled and argument == "__dict__")
    if operation == "CALL" and before[1] in ("id", "getmro"):
        return True
    if is_compiled and (operation == "BINARY_SUBSCR" or before[1] in ("get", "vars")):
        return True
    # The other operand is a name, a constant, a literal or `type(other)`.
    parts = ("LOAD_", "BUILD_", "CALL") if after[0] == ("LOAD_GLOBAL", "type") else ("LOAD_", "BUILD_")
    operator = next(dropwhile(lambda step: step[0].startswith(parts), after))[0]
    return operator == "IS_OP" or (is_compiled and operator == "CONTAINS_OP")


@lru_cache(256)  # each method is read twice, for plain and for compiled code
def _steps(code: CodeType) -> list[Step]:
    """The instructions and their arguments, spelled alike for each version of Python and kind of variable."""
    steps: list[Step] = [("START", None)]
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("_DEREF", "_FAST"), instruction.argval
        if "_FAST" in name:  # Python 3.13 handles two locals in one instruction
            actions = [action for action, noun in pairwise(name.split("_")) if noun == "FAST"]
            variables = value if isinstance(value, tuple) else (value,)
            steps += [(f"{action}_FAST", each) for action, each in zip(actions, variables, strict=False)]
        elif name not in _WITHOUT_EFFECT:
            steps.append(("CALL" if name in ("CALL_FUNCTION", "CALL_METHOD") else name, value))
    return steps
