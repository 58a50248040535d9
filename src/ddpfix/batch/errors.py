"""The error with which a trial stops a forward that no replica could run rightly."""

from ..reporting import Location, calling_line


class NotForReplicas(BaseException):
    """Forward does what only the model itself can. It is no `Exception`, so that forward cannot catch it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.location: Location | None = calling_line()
