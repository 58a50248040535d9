"""Storages, through which `deepcopy`, `pickle`, `torch.save` and `torch.load` carry a tensor's device."""

from typing import Any

import torch
from torch import UntypedStorage

from ..machine import CPU, Place, machine
from ..patching import MonkeyPatches, Original
from ..tags import place_of_storage, tag_storage


def _copy_on(storage: UntypedStorage, place: Place) -> UntypedStorage:
    copy = UntypedStorage(storage.nbytes()).copy_(storage)
    tag_storage(copy, place)
    return copy


def _clone(original: Original, storage: UntypedStorage) -> UntypedStorage:
    gpu = place_of_storage(storage)
    return original(storage) if gpu is None else _copy_on(storage, gpu)


def _cpu(original: Original, storage: UntypedStorage) -> UntypedStorage:
    return original(storage) if place_of_storage(storage) is None else _copy_on(storage, None)


def _to(
    original: Original, storage: UntypedStorage, *, device: Any, non_blocking: bool = False
) -> UntypedStorage:
    gpu = machine.place_named(device)
    if gpu is not None:
        return storage if place_of_storage(storage) is gpu else _copy_on(storage, gpu)
    if torch.device(device) == CPU:
        return storage.cpu()
    return original(storage, device=device, non_blocking=non_blocking)


def _location_tag(original: Original, storage: Any) -> str:
    gpu = place_of_storage(getattr(storage, "_untyped_storage", storage))
    return original(storage) if gpu is None else str(gpu)


def install(patches: MonkeyPatches) -> None:
    patches.wrap(UntypedStorage, "clone", _clone)
    patches.wrap(UntypedStorage, "cpu", _cpu)
    patches.wrap(UntypedStorage, "to", _to)
    patches.wrap(torch.serialization, "location_tag", _location_tag)
