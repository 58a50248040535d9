"""What a trial decided, remembered for each structure of arguments and state of the model."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..inspection.kinds import Kind
from ..replicas.plan import CopyPlan
from ..replicas.writes import Write
from ..reporting import Finding, Location
from ..utils.trees import attributes_of
from .gather.learned import GatherRules
from .scatter import Scatter

_MAX_VARIANTS = 8
_MAX_STRUCTURES = 512
_SMALL = 64
_SETTINGS = frozenset({bool, int, float, str})


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


EVERYTHING = _Everything()


@dataclass(frozen=True)
class Decision:
    splits: bool
    rules: GatherRules | None = None  # None: the joins are guessed
    is_traced: bool = True
    written: Container[str] = EVERYTHING  # the paths of the tensors that forward writes in place
    shares_a_coin: bool = False  # forward draws on the host, once for the whole batch
    inputs_given_gradients: tuple[int, ...] = ()  # forward calls `requires_grad_()` on these
    reason: str = ""  # why it is not split, or not checked
    path: str = ""  # of the result or the write that the reason is about
    location: Location | None = None
    override: Mapping[str, int | None] | None = None  # a `split=` that passed the trial
    may_settle: bool = False  # forward changed the model, so the next trial may go differently
    notes: tuple[str, ...] = ()
    repaired: tuple[Finding, ...] = ()  # what stock DataParallel would have got wrong
    writes: tuple[str, ...] = ()  # the paths of all that forward wrote


class CallSignature(NamedTuple):
    structure: Hashable
    # Numbers and strings may choose a branch, or be new on every call. The first few are each tried.
    variant: Hashable


class Decisions:
    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Hashable, Decision]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._retries: Counter[Hashable] = Counter()
        self._written_names: set[str] = set()  # forward's own counters are not settings

    def signature(
        self, entry: str, split: Scatter, located: tuple[CopyPlan, list[Any]], modes: Hashable
    ) -> CallSignature:
        switches, settings = [], list(split.constants)
        for name, value in _plain_values(*located):
            if type(value) is bool:
                switches.append(value)
            elif name not in self._written_names:
                settings.append(value == 0 if type(value) is float else value)
        return CallSignature(
            (entry, split.structure, located[0].signature, tuple(switches), modes), tuple(settings)
        )

    def get(self, signature: CallSignature) -> Decision | None:
        variants = self._known.get(signature.structure, {})
        if signature.variant in variants or len(variants) < _MAX_VARIANTS:
            return variants.get(signature.variant)
        return min(reversed(variants.values()), key=lambda decision: decision.splits)

    def is_due_for_a_trial(self, signature: CallSignature, decision: Decision) -> bool:
        """Counts a call. A branch may open later, and a join may have fitted its first batch by chance."""
        self._calls[signature.structure] += 1
        count = 1 + self._calls[signature.structure]
        if decision.rules is None or count & (count - 1):
            return False
        return decision.rules.may_be_chance or (count >= 16 and count.bit_length() % 2 == 1)

    def remember(self, signature: CallSignature, decision: Decision) -> None:
        if len(self._known) >= _MAX_STRUCTURES:
            for table in (self._known, self._calls, self._retries):
                table.clear()
        variants = self._known.setdefault(signature.structure, {})
        variants.pop(signature.variant, None)
        variants[signature.variant] = decision
        if len(variants) > _MAX_VARIANTS:
            del variants[next(iter(variants))]

    def note_write(self, write: Write) -> None:
        if isinstance(write.key, str):
            self._written_names.add(write.key)

    def count_retry(self, signature: CallSignature) -> int:
        self._retries[signature.structure] += 1
        return self._retries[signature.structure]


def _plain_values(plan: CopyPlan, objects: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Of the modules, of the helpers and settings that they hold, and of the globals that the code names."""
    for index, (node, held) in enumerate(zip(plan.nodes, objects, strict=True)):
        if node.kind is Kind.MODULE:
            items = vars(held).items()
        elif node.kind is Kind.OBJECT:
            items = attributes_of(held).items()
        elif node.kind is Kind.DICT and len(held) <= _SMALL:
            items = {name: value for name, value in dict.items(held) if type(value) is bool}.items()
        elif index in plan.named_globals:
            items = {name: held.__globals__.get(name) for name in plan.named_globals[index]}.items()
        else:
            continue
        yield from [item for item in items if type(item[1]) in _SETTINGS]
