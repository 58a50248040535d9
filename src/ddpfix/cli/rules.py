"""`ddpfix rules`."""

import difflib
import shutil
import textwrap
from argparse import Namespace

from ..known_errors import KNOWN_ERRORS
from ..reporting import Rule
from ..rules import RULES, explaining
from .terminal import BOLD, CommandError, show, styled

_WIDEST = 100


def run(arguments: Namespace) -> int:
    show(_answer(" ".join(arguments.text)) if arguments.text else _listing())
    return 0


def treatment(rule: Rule) -> str:
    return "patched" if rule.patched else "warning"


def rule_named(text: str, *, else_what: str = "") -> Rule:
    by_name = {rule.name: rule for rule in RULES}
    name = "-".join(text.lower().replace("_", " ").split())
    if name in by_name:
        return by_name[name]
    nearest = difflib.get_close_matches(name, by_name, n=1) or [
        key for key in by_name if name and name in key
    ]
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    quoted = text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."
    raise CommandError(f"there is no finding named {quoted!r}{else_what}. {hint}`ddpfix rules` lists them.")


def _answer(text: str) -> str:
    errors = [error for error in KNOWN_ERRORS if error.matches(text)]
    if not errors:
        return _explanation(rule_named(text, else_what=", and no known error with that text"))
    parts = [
        f"{styled(each.message, BOLD)}\n  {_wrapped(f'With ddpfix: {each.outcome}', 2)}" for each in errors
    ]
    if causes := explaining(text):
        parts.append("The cause:" if len(causes) == 1 else "The possible causes, the likeliest first:")
    return "\n\n".join([*parts, *map(_explanation, causes)])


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
    return "\n".join([*lines, "", "`ddpfix rules NAME` explains one. An error's text works as a name too."])


def _explanation(rule: Rule) -> str:
    sections = {
        "What": _wrapped(rule.what, 2),
        "Why": _wrapped(rule.why, 2),
        "Example": textwrap.dedent(rule.example).strip().replace("\n", "\n  "),
        "Remedy": _wrapped(rule.remedy, 2),
    }
    parts = [f"{styled(title, BOLD)}\n  {text}" for title, text in sections.items()]
    return "\n\n".join([f"{styled(rule.name, BOLD)} ({treatment(rule)})", *parts])
