"""Finds the plan for a call among those made for calls of the same structure.

Numbers and strings may choose a branch, as a task's name does, or be new on every call, as a step number is.
The first few values each get a trial. A call with a later value tries the plan of the most similar call,
and its code path is recorded. It keeps that plan only if it takes a path that the plan was made for.
Where a coin or a tensor's value may choose a branch, that is done for every call.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import eq

from .code_path import CodePath
from .plan import RunWhole, SplitPlan
from .signature import CallSignature

_MAX_TRIED_VALUES = 8
_MAX_KNOWN_VALUES = 1024
_MAX_ENTRIES = 256


@dataclass(eq=False)
class CacheEntry:
    """One kind of call."""

    signature: CallSignature  # of its latest call
    plan: SplitPlan | None = None  # None until it has had a trial
    paths: set[CodePath] = field(default_factory=set)
    calls: int = 0
    retries: int = 0


class PlanCache:
    """The kinds of call that share one structure. Its size is bounded."""

    def __init__(self) -> None:
        self.branches_on_values = False
        self._entries: list[CacheEntry] = []
        self._paths_of_whole_calls: set[CodePath] = set()
        self._tried: set[Hashable] = set()
        self._by_values: dict[Hashable, CacheEntry] = {}

    def exact(self, signature: CallSignature) -> CacheEntry | None:
        """The entry for a call with just these values, which is new if they are among the first few."""
        entry = self._by_values.get(signature.values)
        if entry is None and len(self._tried) < _MAX_TRIED_VALUES and signature.choices not in self._tried:
            self._tried.add(signature.choices)
            entry = self.new_entry(signature)
        return entry

    def nearest(self, signature: CallSignature) -> CacheEntry:
        """The entry whose latest call shares the most values with this one."""
        return max(
            reversed(self._entries), key=lambda entry: sum(map(eq, entry.signature.values, signature.values))
        )

    def assign_by_path(self, signature: CallSignature, path: CodePath, tentative: CacheEntry) -> CacheEntry:
        """The entry for a call that took this path. It is a new one if the path is new."""
        matches = [entry for entry in (tentative, *self._entries) if path in entry.paths]
        # Where one path has both verdicts, the values decide, and running whole is safe for all of them.
        entry = next(
            (each for each in matches if isinstance(each.plan, RunWhole)), matches[0] if matches else None
        )
        if entry is None and isinstance(tentative.plan, RunWhole) and path in self._paths_of_whole_calls:
            entry = tentative  # a trial has followed this path once already, and no split call takes it
        elif entry is None:
            entry = self.new_entry(signature)
            entry.paths.add(path)
            self._paths_of_whole_calls.update([path] if isinstance(tentative.plan, RunWhole) else [])
        self._assign(signature, entry)
        return entry

    def _assign(self, signature: CallSignature, entry: CacheEntry) -> None:
        entry.signature = signature
        self._by_values[signature.values] = entry
        if len(self._by_values) > _MAX_KNOWN_VALUES:
            del self._by_values[next(iter(self._by_values))]

    def new_entry(self, signature: CallSignature) -> CacheEntry:
        entry = CacheEntry(signature)
        self._entries = [*self._entries[1 - _MAX_ENTRIES :], entry]
        self._assign(signature, entry)
        return entry
