"""What the processes of one verification send each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .fingerprints import Snapshot
from .verdict import EngineName

STEPS = 6
# Set in every process that `verify` starts.
INSIDE_VERIFY = "DDPFIX_INSIDE_VERIFY"


@dataclass(frozen=True)
class VerifyJob:
    """What `verify` was asked to do. Every run gets the same one, so it has to be picklable."""

    functions: bytes  # (build, step). Unpickled after the GPUs are set up, since an import may use them.
    gpus: int
    simulated: bool
    default_dtype: str


@dataclass(frozen=True)
class Task:
    """One run. A "reference" does on one device what `engine` should do on several."""

    library: Literal["reference", "stock", "ddpfix"]
    engine: EngineName
    home: Literal["cuda", "cpu"]  # the one device on which the user's code works as written
    perturbed: bool = False  # start from slightly changed weights, to measure what rounding alone does
    # A reference saves its weights here after each step. Any other run loads them after each step.
    resync_folder: Path | None = None

    @property
    def is_distributed(self) -> bool:
        return self.engine == "DistributedDataParallel"


@dataclass
class Record:
    """What one process saw. `gradients` and `weights` have one entry for each step, in order."""

    model: str = ""
    gradients: list[Snapshot] = field(default_factory=list)
    weights: list[Snapshot] = field(default_factory=list)
    epsilon: float = 0.0  # of the coarsest dtype that it computed in
    turned_off: set[str] = field(default_factory=set)  # what rightly differs between runs, such as dropout
    draws_noise: bool = False  # forward uses random numbers that could not be turned off
    warnings: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)  # installed modules that define its layers


@dataclass(frozen=True)
class Failure:
    """A run that raised, crashed or stopped making progress. `step` is None before the first step."""

    outcome: Literal["error", "hang"]
    step: int | None
    detail: str
    traceback: str = ""
