"""Replacements for the parts of torch that need a driver, or that no mode sees.

They sit as low as possible, mostly in `torch._C`, where torch looks them up at each call. A library
that is imported inside the block therefore keeps none of them afterwards.
"""

from ..machine import machine
from ..patching import MonkeyPatches
from . import (
    allocator,
    autograd,
    compilers,
    copies,
    cudnn,
    generators,
    legacy_types,
    nccl,
    runtime,
    storages,
    streams,
)


def install(patches: MonkeyPatches) -> None:
    patches.enter_in_new_threads(machine.simulating)
    driver = (runtime, allocator, streams, generators, cudnn)
    for part in (*driver, legacy_types, storages, autograd, compilers, copies, nccl):
        part.install(patches)
