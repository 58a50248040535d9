"""The errors that splitting a call treats specially."""

import re

import torch

from ..reporting import Location, calling_line

# Only torch's allocator raises OutOfMemoryError. The driver and the libraries allocate for themselves.
_NO_MEMORY = re.compile(
    r"(CUDA|HIP)( driver)? error: out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|Cuda failure.*out of memory"
)
# CUDA keeps these: every later call in the process returns the same error.
_STICKY = re.compile(
    r"(CUDA|HIP) error: (device-side assert|an illegal|misaligned address|unspecified launch failure)"
)


class NotForReplicas(BaseException):
    """Forward does what only the model itself can. It is no `Exception`, so that forward cannot catch it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.location: Location | None = calling_line()


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None


def ends_use_of_gpus(error: BaseException | None) -> bool:
    """Whether nothing can run on a GPU after it, so that a trial or a second try would only hide it."""
    return isinstance(error, RuntimeError) and _STICKY.search(str(error)) is not None


def drop_frames(error: BaseException) -> None:
    """Let the tensors of a failed run be freed at once. Its frames hold them, and hold the error too."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
