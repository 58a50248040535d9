"""A kind of fault, and one occurrence of it."""

from collections.abc import Iterable
from dataclasses import dataclass

from .locations import Location, shortened


def printable(text: str) -> str:
    """Names and source lines are not ours: escape what a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Finding:
    """One fault: where it is, what would have gone wrong, what was done, and the lasting fix."""

    name: str
    module: str  # as in named_modules(), so "" is the model itself
    file: str | None
    line: int | None
    source: str
    problem: str
    action: str
    fix: str
    patched: bool  # False: ddpfix could not repair it, and warned
    parameters: tuple[str, ...] = ()

    def __str__(self) -> str:
        heading = [self.name, self.module or "(model)"]
        if self.file is not None:
            heading.append(f"{shortened(self.file)}:{self.line}")
        lines = ["  ".join(heading)]
        if self.source:
            lines.append(f"    {self.source}")
        lines += [
            f"  {self.problem}",
            f"  {'Patched' if self.patched else 'Warning'}: {self.action}",
            f"  To fix it for good: {self.fix}",
        ]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class Rule:
    """A kind of finding, with the text that `ddpfix rules` and the docs show for it."""

    name: str
    what: str
    why: str
    example: str
    remedy: str
    patched: bool = True

    def finding(
        self,
        module: str = "",
        location: Location | None = None,
        *,
        action: str,
        problem: str | None = None,
        fix: str | None = None,
        parameters: Iterable[str] = (),
    ) -> Finding:
        return Finding(
            name=self.name,
            module=module,
            file=location.file if location else None,
            line=location.line if location else None,
            source=location.source if location else "",
            problem=problem or self.why,
            action=action,
            fix=fix or self.remedy,
            patched=self.patched,
            parameters=tuple(parameters),
        )
