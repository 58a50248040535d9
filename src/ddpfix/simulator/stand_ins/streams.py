"""Streams and events. Every operation has finished when it returns, so there is nothing to wait for."""

import itertools
import threading
import time
from typing import Any

import torch

from ..machine import machine
from ..patching import MonkeyPatches
from .classes import with_simulated_instances

_CUDA = 1  # c10::DeviceType::CUDA
_stream_ids = itertools.count(1)


class _CurrentStreams(threading.local):
    """This thread's current stream on each GPU, and what each open `with stream:` has to restore."""

    def __init__(self) -> None:
        self.id_by_gpu: dict[Any, int] = {}
        self.outer: list[tuple[int, Stream]] = []


_current = _CurrentStreams()


class Event:
    """Replaces `torch.cuda.Event`. It is always complete, and its time is the host's."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self.device: torch.device | None = None
        self._enable_timing = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.device = (stream or _current_stream(None)).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


# `Tensor.record_stream` accepts nothing but a torch.Stream.
class Stream(torch._C.Stream):
    """Replaces `torch.cuda.Stream`. It has a device and an id, and never any work to wait for."""

    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if not identity:
            gpu = machine.gpu() if device is None else machine.place_named(device)
            if gpu is None:
                raise ValueError(f"Expected a cuda device, but got: {device}")
            identity = {"stream_id": next(_stream_ids), "device_index": gpu.index, "device_type": _CUDA}
        stream = super().__new__(cls, **identity)
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def __enter__(self) -> "Stream":
        _current.outer.append((machine.gpu().index, _current_stream(self.device_index)))
        _select(self)
        return self

    def __exit__(self, *exception: object) -> None:
        index, stream = _current.outer.pop()
        _select(stream)
        machine.exchange_current(index)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _current_identity(index: int | None) -> tuple[int, int, int]:
    gpu = machine.gpu(index)
    return _current.id_by_gpu.get(gpu, 0), gpu.index, _CUDA


def _current_stream(index: int | None) -> Stream:
    stream_id, index, _ = _current_identity(index)
    return Stream(stream_id=stream_id, device_index=index, device_type=_CUDA)


def _select_by_id(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    machine.exchange_current(device_index)
    _current.id_by_gpu[machine.gpu()] = stream_id


def _select(stream: Stream) -> None:
    _select_by_id(stream.stream_id, stream.device_index)


def _generic_stream(device: Any = None, *args: Any, **kwargs: Any) -> Stream | None:
    if args or kwargs.get("device_type", _CUDA) != _CUDA:
        return None
    return Stream(device, **kwargs) if device is None or machine.place_named(device) else None


def _generic_event(device: Any = None, **kwargs: Any) -> Event | None:
    return Event(**kwargs) if device is None or machine.place_named(device) else None


def install(patches: MonkeyPatches) -> None:
    for module in (torch.cuda, torch.cuda.streams):
        patches.set(module, "Stream", Stream)
        patches.set(module, "Event", Event)
    patches.set(torch, "Stream", with_simulated_instances(torch.Stream, _generic_stream))
    patches.set(torch, "Event", with_simulated_instances(torch.Event, _generic_event))
    patches.set(torch._C, "_cuda_getCurrentStream", _current_identity)
    patches.set(torch._C, "_cuda_getDefaultStream", lambda index: (0, machine.gpu(index).index, _CUDA))
    patches.set(torch._C, "_cuda_setStream", _select_by_id)
    patches.set(torch._C, "_accelerator_getStream", _current_stream)
    patches.set(torch._C, "_accelerator_setStream", _select)
    # DataParallel keeps its side streams here, one for each GPU that it saw first.
    patches.set(torch.nn.parallel._functions, "_streams", None)
