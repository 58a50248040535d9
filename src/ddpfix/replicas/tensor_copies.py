"""Copies of unregistered tensors on other devices, kept until the tensor changes."""

import threading
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_private.modules import base_of, version_of

MAX_KEPT_ELEMENTS = 2**24


class _Kept(NamedTuple):
    """One cached copy, and what shows that it is still current."""

    copy: torch.Tensor
    version: int
    # Writes through `.data` or NumPy advance no version, so only the values can tell.
    snapshot: torch.Tensor


class TensorCopies:
    """A cache for one model, shared by its replicas' threads. It keeps no original alive."""

    def __init__(self) -> None:
        self._kept: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._lock = threading.Lock()

    def keep_copies_of(self, tensor: torch.Tensor) -> None:
        """Say that the tensor outlives a call. Copies of the others are not worth keeping."""
        if tensor.layout is torch.strided and tensor.numel() <= MAX_KEPT_ELEMENTS:
            with self._lock:
                self._kept.setdefault(tensor, {})

    def copy(self, tensor: torch.Tensor, device: torch.device, user: object = None) -> torch.Tensor:
        """A copy on `device`, never the tensor itself. Each `user`, such as a replica, gets its own."""
        base = base_of(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            return tensor.to(device, copy=True)
        if (
            tensor not in self._kept
            and base is not None
            and base in self._kept
            and _is_plain_view(tensor, base)
        ):
            whole = self.copy(base, device, user)
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        copies = self._kept.get(tensor)
        if copies is None:
            return tensor.to(device, copy=True)
        kept = copies.get((device, user))
        if kept is None or not _is_current(kept, tensor):
            # Made in inference mode, it could not be used in training later.
            with torch.inference_mode(False), torch.no_grad():
                copy = tensor.to(device, copy=True)
                shared = (other.snapshot for other in list(copies.values()) if _equal(other.snapshot, tensor))
                snapshot = next(shared, None)
                kept = _Kept(copy, version_of(copy), tensor.clone() if snapshot is None else snapshot)
            copies[device, user] = kept
        return kept.copy

    def clear(self) -> None:
        self._kept.clear()


def _is_plain_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    return (
        view.dtype == base.dtype and base.is_contiguous() and not base.storage_offset() and not view.is_conj()
    )


def _is_current(kept: _Kept, tensor: torch.Tensor) -> bool:
    return version_of(kept.copy) == kept.version and _equal(kept.snapshot, tensor)


def _equal(snapshot: torch.Tensor, tensor: torch.Tensor) -> bool:
    return (
        snapshot.dtype == tensor.dtype and snapshot.device == tensor.device and torch.equal(snapshot, tensor)
    )
