"""Prints docs/findings.md, from the same rules that `ddpfix rules` shows.

With `--errors`, it prints the README's table of errors.
"""

import sys
import textwrap

from ..known_errors import KNOWN_ERRORS
from ..reporting import Rule
from ..rules import RULES
from .rules import treatment

_OPENING = """\
# Findings

<!-- Generated from ddpfix.rules.RULES: python -m ddpfix.cli.findings_page > docs/findings.md -->

Every kind of finding that a report can hold. `prepare` repairs those marked *patched*, and the remedy
removes the need for it. For a *warning*, the remedy is up to you. `ddpfix rules NAME` shows the same text.

| Finding | Kind | What it is |
|---|---|---|"""


def page() -> str:
    rows = [f"| [`{rule.name}`](#{rule.name}) | {treatment(rule)} | {_cell(rule.what)} |" for rule in RULES]
    return "\n\n".join(["\n".join([_OPENING, *rows]), *map(_section, RULES)]) + "\n"


def error_table() -> str:
    rows = ["| Under stock PyTorch | With ddpfix | Findings |", "|---|---|---|"]
    for error in KNOWN_ERRORS:
        links = ", ".join(f"[{name}](docs/findings.md#{name})" for name in error.rules)
        rows.append(f"| `{_cell(error.message)}` | {_cell(error.outcome)} | {links} |")
    return "\n".join(rows) + "\n"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _section(rule: Rule) -> str:
    # Not marked as Python: an example is a fragment, and does not run by itself.
    example = f"```text\n{textwrap.dedent(rule.example).strip()}\n```"
    parts = [
        f"## {rule.name}",
        rule.what,
        f"**Why it matters.** {rule.why}",
        example,
        f"**Remedy.** {rule.remedy}",
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(error_table() if sys.argv[1:] == ["--errors"] else page(), end="")
