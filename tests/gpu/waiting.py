"""Blocks in which the host must not wait for the GPU. CUDA enforces that, and stand-ins do when simulated."""

import contextlib
from unittest import mock

import torch

from ..conftest import is_simulated

_READS = ("item", "tolist", "cpu", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")


@contextlib.contextmanager
def _refusing(*functions):
    def refuse(*args, **kwargs):
        raise RuntimeError("called a synchronizing CUDA operation")

    def on_the_cpu_only(read):
        def call(tensor, *args, **kwargs):
            function = refuse if tensor.is_cuda else read
            with torch._C.DisableTorchFunction():  # a mode would look the method up again
                return function(tensor, *args, **kwargs)

        return call

    waits = [(owner, "synchronize") for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event)]
    with contextlib.ExitStack() as stack:
        for name in _READS:
            read = on_the_cpu_only(getattr(torch.Tensor, name))
            stack.enter_context(mock.patch.object(torch.Tensor, name, read))
        for owner, name in (*waits, *functions):
            stack.enter_context(mock.patch.object(owner, name, refuse))
        yield


@contextlib.contextmanager
def without_waiting():
    """CUDA's debug mode misses some explicit waits, so the stand-ins are used on real GPUs too."""
    with _refusing(), contextlib.ExitStack() as undo:
        if not is_simulated():
            torch.cuda.set_sync_debug_mode("error")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def graphed(function):
    """Captures `function` in a CUDA graph, and returns what replays it.

    Simulated GPUs record nothing. There each replay runs `function` again, under the rules of a capture.
    """
    if not is_simulated():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        return graph.replay

    def replay():
        # An event that is recorded in a capture can never be queried.
        events = (torch.cuda.Event, "query"), (torch.cuda.Event, "record")
        capturing = mock.patch.object(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: True)
        with _refusing(*events), capturing:
            function()

    return replay


@contextlib.contextmanager
def on_side_stream(stream=None):
    stream = stream or torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)
