"""Whether a backward pass ends with an exchange. As in DDP, `no_sync` counts where forward ran."""

from collections.abc import Callable
from enum import Enum, auto

from torch import nn

SYNC_FLAG = "require_backward_grad_sync"


def may_sync(model: Callable[[], nn.Module | None]) -> bool:
    """False inside `no_sync`. The flag is on the model, since Accelerate and Lightning write it there."""
    return bool(getattr(model(), "__dict__", {}).get(SYNC_FLAG, True))


class _Forwards(Enum):
    """Where the forwards since the last backward pass ran."""

    NONE = auto()
    SYNC = auto()  # the last one ran outside `no_sync`
    NO_SYNC = auto()  # all ran inside it
    MIXED = auto()  # the last one ran inside it, and an earlier one outside


class SyncDecision:
    """Decides for each backward pass of one model, from the forwards that came before it."""

    def __init__(self, may_sync: Callable[[], bool]) -> None:
        self._may_sync = may_sync
        self._forwards = _Forwards.NONE

    def record_forward(self) -> None:
        if self._may_sync():
            self._forwards = _Forwards.SYNC
        elif self._forwards is _Forwards.NONE:
            self._forwards = _Forwards.NO_SYNC
        elif self._forwards is _Forwards.SYNC:
            self._forwards = _Forwards.MIXED

    def forget_forwards(self) -> None:
        self._forwards = _Forwards.NONE

    def decide(self, *, is_inside_forward: bool) -> bool:
        """When backward begins. Where the forwards do not settle it, the place of backward itself does."""
        forwards, self._forwards = self._forwards, _Forwards.NONE
        if is_inside_forward or forwards in (_Forwards.NONE, _Forwards.MIXED):
            return self._may_sync()
        return forwards is _Forwards.SYNC
