"""What a patch is."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import nn

from ..device_guard.guard import Mismatch
from ..inspection.graph import ModelGraph
from ..replicas.replica import Replica
from ..reporting import Finding, Location, Reporter, Rule


class Patch:
    """The detection and the repair of one kind of fault, for one prepared model.

    Only `rule` and `detect` are required. The other methods are the points at which the engines let a
    patch act. A patch must not keep the model alive.
    """

    rule: ClassVar[Rule]
    is_for_replicas: ClassVar[bool] = False  # only replicas have the fault, so a rank needs no repair
    # The causes of `Mismatch` that the device guard may repair while this patch is on.
    repairs: ClassVar[frozenset[Mismatch.Cause]] = frozenset()

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def detect(self, graph: ModelGraph) -> Iterable[Finding]:
        """At `prepare`: the faults that references and bytecode show. It changes nothing."""
        raise NotImplementedError

    def classes_to_guard(self, graph: ModelGraph, is_replicated: bool) -> set[str]:
        """The qualified names of the module classes in which some branch may meet a mismatch."""
        return set()

    def on_replica(self, replica: Replica) -> None:
        """Before each replica runs. It changes the replica alone, so it needs no undo."""

    def on_write(self, model: nn.Module, path: str) -> None:
        """The first time that what the replicas wrote at `path` is written to the model."""

    def on_rank(self, model: nn.Module, device: torch.device) -> None:
        """Under DDP, before the model's first call on `device`."""

    def on_mismatch(self, mismatch: Mismatch, module: str, location: Location | None) -> None:
        """Under any engine, the first time that a line meets one of the causes in `repairs`."""

    def teardown(self) -> None:
        """Remove whatever `on_rank` left on the user's objects."""
