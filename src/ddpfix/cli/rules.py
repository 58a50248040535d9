"""`ddpfix rules`."""

import difflib
import shutil
import textwrap
from argparse import Namespace

from ..reporting import Rule
from ..rules import RULES
from .terminal import BOLD, CommandError, show, styled

_WIDEST = 100


def run(arguments: Namespace) -> int:
    show(_listing() if arguments.name is None else _explanation(_rule_named(arguments.name)))
    return 0


def treatment(rule: Rule) -> str:
    return "patched" if rule.patched else "warning"


def _rule_named(name: str) -> Rule:
    by_name = {rule.name: rule for rule in RULES}
    if rule := by_name.get(name.lower().replace("_", "-")):
        return rule
    nearest = difflib.get_close_matches(name, by_name, n=1) or [key for key in by_name if name in key]
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise CommandError(f"there is no finding named {name!r}. {hint}`ddpfix rules` lists them.")


def _wrapped(text: str, indent: int) -> str:
    width = max(indent + 30, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
    lines = textwrap.wrap(text, width - indent, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(lines)


def _listing() -> str:
    width = max(len(rule.name) for rule in RULES) + 2
    lines = [
        f"{styled(rule.name.ljust(width), BOLD)}{treatment(rule)}  {_wrapped(rule.what, width + 9)}"
        for rule in RULES
    ]
    return "\n".join([*lines, "", "`ddpfix rules NAME` explains one."])


def _explanation(rule: Rule) -> str:
    sections = {
        "What": _wrapped(rule.what, 2),
        "Why": _wrapped(rule.why, 2),
        "Example": textwrap.dedent(rule.example).strip().replace("\n", "\n  "),
        "Remedy": _wrapped(rule.remedy, 2),
    }
    parts = [f"{styled(title, BOLD)}\n  {text}" for title, text in sections.items()]
    return "\n\n".join([f"{styled(rule.name, BOLD)} ({treatment(rule)})", *parts])
