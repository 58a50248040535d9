"""Whether a backward pass ends with an exchange. As in DDP, `no_sync` counts where forward ran."""

from collections.abc import Callable


class SyncDecision:
    def __init__(self, may_sync: Callable[[], bool]) -> None:
        self._may_sync = may_sync
        self.is_in_call = False
        self.forget_forwards()

    def forget_forwards(self) -> None:
        self._last_forward_syncs: bool | None = None
        self._any_forward_syncs = False

    def call_ended(self, has_graph: bool) -> None:
        self.is_in_call = False
        if has_graph:
            self._last_forward_syncs = self._may_sync()
            self._any_forward_syncs |= self._last_forward_syncs

    def take(self) -> bool:
        last, any_syncs = self._last_forward_syncs, self._any_forward_syncs
        self.forget_forwards()
        if self.is_in_call or last is None:  # Lightning may run backward inside forward
            return self._may_sync()
        return last or (any_syncs and self._may_sync())
