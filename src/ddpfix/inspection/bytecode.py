"""What a function's bytecode refers to. No source is needed."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from ..reporting import Location

_CACHED_CODES = 4096
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STATEMENT_ENDS = ("STORE_", "DELETE_", "RETURN_", "POP_TOP", "POP_JUMP", "YIELD_")

Lines = list[tuple[int, dis.Instruction]]


class Load(NamedTuple):
    """A read of a variable or of a dotted name such as `self.first.weight`.

    The chain starts with "" where the first attribute is read from an expression, as in `f(x).weight`.
    """

    chain: tuple[str, ...]
    location: Location
    is_called: bool = False


class Statement(NamedTuple):
    """The names and the string constants, keywords among them, that one statement uses.

    Bytecode does not mark statements, so one is taken to end at a store, a return, a pop or a branch.
    """

    location: Location
    names: tuple[str, ...]
    strings: tuple[str, ...]
    stored_attribute: str | None
    receiver: str | None  # the variable through which it stores an attribute or an item


class Decoded(NamedTuple):
    """What a function and the functions in it refer to. It is cached and shared, so it is immutable."""

    loads: tuple[Load, ...]
    statements: tuple[Statement, ...]
    globals: frozenset[str]
    assigned: frozenset[str]  # the `global` and `nonlocal` variables that it assigns


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


@lru_cache(_CACHED_CODES)
def names_in(code: CodeType) -> frozenset[str]:
    """Every attribute and global that the code names. Far cheaper than decoding it."""
    return frozenset(name for part in nested(code) for name in part.co_names)


@lru_cache(_CACHED_CODES)
def strings_in(code: CodeType) -> frozenset[str]:
    return frozenset(text for part in nested(code) for text in part.co_consts if type(text) is str)


def decoded(code: CodeType) -> Decoded:
    return _decoded(code, code.co_filename)  # equal code objects may come from two files


@lru_cache(_CACHED_CODES)
def _decoded(code: CodeType, file: str) -> Decoded:
    loads: list[Load] = []
    statements: list[Statement] = []
    used, assigned = set(), set()
    for part in nested(code):
        lines = list(_instructions(part))
        loads += _loads(lines, file)
        statements += _statements(lines, part, file)
        for _, instruction in lines:
            name, value = instruction.opname, instruction.argval
            if name in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                used.add(value)
            if name == "STORE_GLOBAL" or (name == "STORE_DEREF" and value in code.co_freevars):
                assigned.add(value)
    return Decoded(tuple(loads), tuple(statements), frozenset(used), frozenset(assigned))


def _instructions(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname != "EXTENDED_ARG":
            yield line, instruction


def _loads(lines: Lines, file: str) -> Iterator[Load]:
    chain: list[str] = []
    chain_line, is_called = 0, False
    for line, instruction in lines:
        name, value = instruction.opname, instruction.argval
        if name in _ATTRIBUTE_LOADS:
            chain, chain_line = [*(chain or [""]), value], line
            is_called = name == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
            continue
        if name in ("COPY", "DUP_TOP") and chain:  # the receiver of an augmented assignment
            continue
        if chain:
            yield Load(tuple(chain), Location(file, chain_line), is_called)
            chain, is_called = [], False
        if name.startswith(_VARIABLE_LOADS):
            if isinstance(value, tuple):  # Python 3.13 handles two locals at once
                yield Load(value[:1], Location(file, line))
                value = value[-1]
            chain, chain_line = [value], line


def _statements(lines: Lines, code: CodeType, file: str) -> Iterator[Statement]:
    names: list[str] = []
    strings: list[str] = []
    first_line, previous, root = None, "", ""
    for line, instruction in lines:
        name, value = instruction.opname, instruction.argval
        if name.startswith(_VARIABLE_LOADS):
            root = value[-1] if isinstance(value, tuple) else value
        if name.startswith(_VARIABLE_LOADS) or name in _ATTRIBUTE_LOADS:
            names.extend(value if isinstance(value, tuple) else [value])
            first_line = first_line or line
        elif name in ("LOAD_CONST", "KW_NAMES"):
            value = code.co_consts[instruction.arg or 0]
            strings.extend(text for text in (value if type(value) is tuple else [value]) if type(text) is str)
        elif name.startswith(_STATEMENT_ENDS) and first_line:
            stored = value if name == "STORE_ATTR" else None
            # An augmented assignment loads its receiver first, and any other last.
            receiver = names[0] if previous.startswith(("SWAP", "ROT_")) else root
            is_store = name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
            yield Statement(
                Location(file, first_line),
                tuple(names),
                tuple(strings),
                stored,
                receiver if is_store else None,
            )
            names, strings, first_line = [], [], None
        previous = name
