"""What the processes of one verification send each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .fingerprints import Snapshot
from .verdict import Engine

STEPS = 6
# Set in every process that `verify` starts.
INSIDE_VERIFY = "DDPFIX_INSIDE_VERIFY"


@dataclass(frozen=True)
class Job:
    functions: bytes  # (build, step), opened only once the GPUs are there: importing them may look for some
    gpus: int
    simulated: bool
    default_dtype: str


@dataclass(frozen=True)
class Task:
    """One run. A "reference" does on one device what `engine` should do on several."""

    library: Literal["reference", "stock", "ddpfix"]
    engine: Engine
    home: Literal["cuda", "cpu"]  # the one device on which the user's code works as written
    nudged: bool = False  # start from weights a hair away, to see how far rounding alone can carry
    anchors: Path | None = None  # a reference leaves each step's weights here, and other runs go on from them

    @property
    def is_distributed(self) -> bool:
        return self.engine == "DistributedDataParallel"


@dataclass
class Record:
    """What one process saw, step by step."""

    model: str = ""
    gradients: list[Snapshot] = field(default_factory=list)
    weights: list[Snapshot] = field(default_factory=list)
    epsilon: float = 0.0  # of the coarsest dtype that it computed in
    silenced: set[str] = field(default_factory=set)  # the rightful differences that were turned off
    draws_noise: bool = False  # forward uses random numbers that could not be turned off
    warnings: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)  # installed modules that define its layers


@dataclass(frozen=True)
class Failure:
    outcome: Literal["error", "hang"]
    step: int | None
    detail: str
    traceback: str = ""
