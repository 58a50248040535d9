"""What an architecture needs beyond the general rules."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from .batches import MakeInputs


class Entry:
    def __init__(
        self,
        head: str = "",
        inputs: MakeInputs | None = None,
        *,
        default: Callable[[], PreTrainedConfig] | None = None,  # where the class has no usable one
        excluded: str = "",
        **settings: Any,
    ) -> None:
        self.head, self.inputs, self.default, self.excluded = head, inputs, default, excluded
        self.settings = settings
