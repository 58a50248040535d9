"""What the command and the script's processes tell each other, through files in the run's folder."""

import os
import pickle
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ...reporting import Finding, Location
from ..fingerprints import Snapshot

FOLDER_VARIABLE = "DDPFIX_VERIFY_FOLDER"


class DatasetKey(NamedTuple):
    """Names a data set alike in every process and run."""

    kind: str
    length: int
    number: int  # among those of that kind and length


class IterationKey(NamedTuple):
    """Names one iteration over a DataLoader alike in every process and run."""

    dataset: DatasetKey
    line: Location | None
    number: int  # among those of that data set and line


@dataclass
class Iteration:
    """The indices of the batches that were read, and how many batches there are in all."""

    length: int | None
    batches: list[list[Any]] = field(default_factory=list)
    seeds: list[list[int]] = field(default_factory=list)  # of the noise that each sample had on its rank


@dataclass(frozen=True)
class ScriptTask:
    """What each process of one run is to do."""

    steps: int
    is_reference: bool
    batches: dict[IterationKey, Iteration] = field(default_factory=dict)  # to read in place of its own
    stream_factor: int = 1  # multiplies the batch size of an iterable data set
    perturbed: bool = False  # as in `Task`
    resync_folder: Path | None = None  # as in `Task`
    supervisor: int = field(default_factory=os.getpid)


Rows = list[list[float]]


class LayerCall(NamedTuple):
    """A few of the values that one call of a layer with weights returned."""

    kind: str
    name: str  # known in the reference only
    views: list[Rows]  # a row for each sample, for each dimension that may hold the batch
    inputs: list[Rows]  # of the outermost call around it: a row for each sample of each tensor


@dataclass
class StepCalls:
    """The calls with gradients on since the last optimizer step."""

    layers: dict[str, list[LayerCall]] = field(default_factory=dict)  # by device, in order
    inputs: list[list[Rows]] = field(default_factory=list)  # of each outermost call
    iterations: set[IterationKey] = field(default_factory=set)  # that the samples came from
    count: int = 0  # of the calls of layers with weights, kept or not
    epsilon: float = 0.0  # of the coarsest dtype
    draws_noise: bool = False  # that could not be held still


class StepTaken(NamedTuple):
    """One optimizer step. A parameter is named by its optimizer and its place in it."""

    start: Snapshot  # the weights before it, for parameters that have not been stepped before
    gradients: Snapshot  # before any clipping
    weights: Snapshot
    rates: list[float]
    names: dict[str, str]  # as the script knows the parameters, in the reference only
    forwards: StepCalls
    turned_off: set[str]
    is_under_trainer: bool


class BatchRead(NamedTuple):
    """The sampler of a loader has given the indices of one batch."""

    iteration: IterationKey | None  # None for an iterable data set
    length: int | None
    indices: list[Any]
    own_size: int  # of the batch that the script would have read


class FileWritten(NamedTuple):
    """A path is about to be written, made or removed."""

    path: str
    is_new: bool
    is_truncated: bool  # so two writers would spoil it
    line: Location | None
    is_removed: bool = False


class Crashed(NamedTuple):
    """An exception that nothing caught."""

    summary: str
    traceback: str
    findings: list[Finding]  # that explain it


class Heartbeat(NamedTuple):
    """Sent once a second."""

    is_busy: bool
    position: str  # of the main thread


Event = StepTaken | BatchRead | FileWritten | Crashed | Heartbeat | Finding


class Sender(NamedTuple):
    """The process that an event comes from."""

    pid: int
    rank: int
    ranks: int


def this_process() -> Sender:
    if dist.is_available() and dist.is_initialized():
        return Sender(os.getpid(), dist.get_rank(), dist.get_world_size())
    return Sender(os.getpid(), int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1))


def send(event: Event) -> None:
    file = Path(os.environ[FOLDER_VARIABLE], f"{time.time_ns()}-{os.getpid()}-{threading.get_ident()}")
    file.write_bytes(pickle.dumps((this_process(), event)))
    file.rename(file.with_suffix(".event"))  # so that it is never read half-written


def receive(folder: Path) -> Iterator[tuple[Sender, Event]]:
    """The events that have not been received yet, in order."""
    for file in sorted(folder.glob("*.event")):
        yield pickle.loads(file.read_bytes())
        file.unlink()
