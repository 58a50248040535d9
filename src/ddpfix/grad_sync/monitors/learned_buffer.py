"""Warns of a buffer, such as a codebook, that each rank updates from its own batch."""

from collections.abc import Mapping

from ...comm.collectives import checksums
from ...reporting import Finding, Rule
from ...reporting.wording import listed
from ...torch_private.reducer import keeps_batch_statistics
from ..param_table import common_module
from .base import Monitor, Step, differing_ranks

LEARNED_BUFFER = Rule(
    name="learned-buffer",
    what="A buffer other than batch statistics is learned from each rank's own batch.",
    why="Every rank gets the first rank's copy, so the buffer never learns from the other ranks' data.",
    example="self.codebook.lerp_(batch_means, 0.01)",
    remedy="Average the update first: dist.all_reduce(batch_means), then divide by the number of ranks.",
    patched=False,
)


class LearnedBuffer(Monitor[list[int]]):
    """Compares a checksum of each buffer. Batch statistics are left out: they differ under stock DDP too."""

    rule = LEARNED_BUFFER

    def __init__(self) -> None:
        self._names: list[str] = []  # of the buffers that were collected last

    def collect(self, step: Step) -> list[int]:
        modules = step.root.named_modules() if step.buffers else ()
        exempt = {path for path, module in modules if keeps_batch_statistics(module)}
        self._names = [name for name in step.buffers if name.rpartition(".")[0] not in exempt]
        return checksums([step.buffers[name] for name in self._names])

    def check(self, step: Step, by_rank: Mapping[int, list[int]]) -> Finding | None:
        names = list(differing_ranks(self._names, by_rank))
        if not names:
            return None
        return self.rule.finding(
            common_module(names),
            problem=f"Each rank changes {listed(names)} in its own way. {self.rule.why}",
            action="the first rank's copy replaces the others after each backward pass, as in stock DDP.",
            parameters=names,
        )
