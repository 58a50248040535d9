"""Device-side asserts: a kernel that meets a bad index or value ends all use of the GPUs.

CUDA's kernels check on the device what the CPU's check on the host. So the CPU's error tells which it was.
"""

import re
from collections.abc import Sequence
from typing import Any

from ..reporting.locations import calling_line, quoted
from .machine import machine

_BAD_INDEX = re.compile(
    r"index (-?\d+) is out of bounds for|index out of range in self|tried to access index"
    r"|INDICES element is out of DATA bounds|Index -?\d+ of input takes value|Expected idx >= 0"
)
_BAD_VALUE = re.compile(
    r"Target -?\d+ is out of bounds|target out of range|Class values must be"
    r"|all elements of (input|target) should be between 0 and 1|Number of elements of source < number of ones"
    r"|probability tensor contains|invalid multinomial distribution|Expected p_in >= 0|invalid Poisson rate"
    r"|allocated size does not match required size|Found an invalid max index"
)


def is_device_side(name: str, args: Sequence[Any], error: Exception) -> bool:
    """Whether CUDA would have found this error in the kernel, and not before launching it."""
    if name == "_assert_async":
        return "ambiguous" not in str(error)
    if (found := _BAD_INDEX.search(str(error))) is None:
        return _BAD_VALUE.search(str(error)) is not None
    if name not in ("__getitem__", "__setitem__") or found[1] is None:
        return True
    # A plain integer in a subscript selects a view, on the host.
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    integers = (each for each in parts if hasattr(each, "__index__") and not getattr(each, "ndim", 0))
    return int(found[1]) not in map(int, integers)


def trigger(error: Exception) -> None:
    """Raise CUDA's error, now and at each later use of any GPU in this block."""
    machine.failure = machine.failure or (
        f"CUDA error: device-side assert triggered\nAt {quoted(calling_line())}: {error}\n"
        "As on real GPUs, every later use of CUDA in this process fails too."
    )
    machine.check_usable()
