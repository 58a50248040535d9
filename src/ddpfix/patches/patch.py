"""What a patch is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..inspection.graph import Survey
from ..replicas.replica import Replica
from ..reporting import Finding, Rule


@dataclass(frozen=True)
class Patch:
    rule: Rule
    detect: Callable[[Survey], Iterable[Finding]]  # changes nothing
    repair: Callable[[Replica], None]  # changes the replica alone, so it needs no undo
