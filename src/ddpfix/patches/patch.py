"""What a patch is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..inspection.graph import ModelGraph
from ..replicas.replica import Replica
from ..reporting import Finding, Rule


@dataclass(frozen=True)
class Patch:
    rule: Rule
    detect: Callable[[ModelGraph], Iterable[Finding]]  # changes nothing
    repair: Callable[[Replica], None]  # changes the replica alone, so it needs no undo
