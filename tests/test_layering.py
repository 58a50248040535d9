"""The rules in docs/architecture.md about what may import what, and who may read the stack."""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest

import ddpfix

PACKAGE = Path(ddpfix.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
TOOLS = {"cli", "verification", "simulator"}
ABOVE_THE_LIBRARIES = {"engines", "session", "api", "diagnosis", "script", *TOOLS}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported_parts(path):
    package = ".".join(["ddpfix", *path.parent.parts])
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("ddpfix."))


def reached_from(part):
    """The parts that it imports, directly or through others."""
    reached, pending = set(), [part]
    for each in pending:
        new = {name for path in SOURCES if part_of(path) == each for name in imported_parts(path)} - reached
        reached |= new
        pending += new
    return reached


@pytest.mark.parametrize(
    ("part", "needs", "forbidden"),
    [
        ("batch", "replicas", {"grad_sync", "comm", *ABOVE_THE_LIBRARIES}),
        ("grad_sync", "comm", {"batch", "replicas", "patches", *ABOVE_THE_LIBRARIES}),
        ("comm", "torch_private", {"grad_sync", "batch", *ABOVE_THE_LIBRARIES}),
        ("api", "engines", TOOLS),
    ],
)
def test_imports_run_one_way(part, needs, forbidden):
    reached = reached_from(part)
    assert needs in reached
    assert not reached & forbidden


def test_one_file_walks_the_stack():
    walkers = [
        str(path)
        for path, tree in SOURCES.items()
        if part_of(path) not in {"reporting", *TOOLS}
        and re.search(r"_getframe|currentframe|\.f_back|inspect\.stack|import .*\bstack\b", ast.unparse(tree))
    ]
    assert walkers == ["stack.py"]


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    classes = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    assert [
        name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1
    ] == []


def test_every_note_that_is_cited_exists():
    text = "\n".join((PACKAGE / path).read_text() for path in SOURCES)
    written = set(re.findall(r"^\[Note: (.+)\]$", text, re.MULTILINE))
    assert written == set(re.findall(r"[Ss]ee\s+\[Note: ([^]]+)\]", text)) != set()
