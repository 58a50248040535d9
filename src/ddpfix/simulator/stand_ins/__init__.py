"""Replacements for the parts of torch that need a driver, or that no mode sees.

They sit as low as possible, mostly in `torch._C`, where torch looks them up at each call. A library
that is imported inside the block therefore keeps none of them afterwards.
"""

from ..machine import machine
from ..patching import MonkeyPatches
from . import autograd, compilers, copies, generators, legacy_types, nccl, runtime, storages, streams


def install(patches: MonkeyPatches) -> None:
    patches.enter_in_new_threads(machine.simulating)
    for part in (runtime, streams, generators, legacy_types, storages, autograd, compilers, copies, nccl):
        part.install(patches)
