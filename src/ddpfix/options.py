"""The arguments of `prepare`, once they have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    strategy: str = "auto"
    device_ids: tuple[int, ...] | None = None
    split: Mapping[str, int | None] = field(default_factory=dict)
    gather: Mapping[str, int | str] = field(default_factory=dict)
    skip: frozenset[str] = frozenset()
    strict: bool = False
    ddp_kwargs: Mapping[str, Any] = field(default_factory=dict)
