"""Where one model is in a training step."""

from enum import Enum, auto


class Phase(Enum):
    """A step is IDLE, FORWARD, IDLE, BACKWARD and IDLE again.

    Lightning's manual optimization runs backward inside forward. That is FORWARD, BACKWARD, FORWARD_RESUMED
    and IDLE, where the middle two may repeat. A forward or a backward pass that raises leaves the phase as it
    is, until the next one begins.
    """

    IDLE = auto()
    FORWARD = auto()  # in a call that trains
    FORWARD_RESUMED = auto()  # still in that call, after a backward pass inside it
    BACKWARD = auto()  # reached by a backward pass that will end with an exchange
    BACKWARD_NO_SYNC = auto()  # reached by one that only accumulates
    CLOSED = auto()  # restored, deleted or taken over by another wrapper. No phase follows this one.
