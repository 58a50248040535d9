"""The three things that can be decided about a kind of call."""

import enum
from collections.abc import Container
from dataclasses import KW_ONLY, dataclass, field

from ..replicas.replica import ALL_PATHS
from ..reporting import Finding, Location
from .code_path import CodePath
from .draws import DrawPlan
from .gather.learned import GatherRules
from .scatter import Reading


@dataclass(frozen=True)
class Verified:
    """A trial gave the one-device result, and learned how to gather it."""

    rules: GatherRules
    _: KW_ONLY
    reading: Reading
    draws: DrawPlan
    needs_trace: bool  # some scalar is gathered at its reductions
    written_tensors: frozenset[str]  # the paths of the tensors that forward writes in place
    written_paths: tuple[str, ...]  # of the writes that stock DataParallel would lose or race for
    stock_faults: tuple[Finding, ...]  # what stock DataParallel would have got wrong
    inputs_given_gradients: tuple[int, ...]  # forward calls `requires_grad_()` on these
    notes: tuple[str, ...]
    code_path: CodePath  # of the chunks that were checked
    branches_on_values: bool  # forward draws on the host or reads a tensor, so its code path may change
    repeats_work: bool = False  # every replica runs every layer on all the samples
    unchecked: str = ""  # what the trial could not compare, of which the user is warned


class Basis(enum.Enum):
    """Why a call is split although no trial has verified it."""

    UNTRIED = enum.auto()  # `skip=` turns the trial off
    OVERRIDE = enum.auto()  # the trial did not pass, but `split=` names everything
    INCONCLUSIVE = enum.auto()  # the trial could not tell
    FORWARD_RAISES = enum.auto()  # the split is not the cause, and the real call will raise the error


@dataclass(frozen=True)
class Unverified:
    """The call is split, and its results are gathered by their shapes."""

    basis: Basis
    reason: str = ""
    _: KW_ONLY
    reading: Reading = field(default_factory=Reading)
    draws: DrawPlan = field(default_factory=DrawPlan)
    is_provisional: bool = False  # as in `RunWhole`
    has_run: bool = False
    written_tensors: Container[str] = ALL_PATHS  # known once it has run


@dataclass(frozen=True)
class RunWhole:
    """Splitting would change the result, so the model itself runs the call on the first GPU."""

    reason: str
    path: str = ""  # of the result or the write that `reason` is about
    location: Location | None = None
    _: KW_ONLY
    forced_split: Unverified | None = None  # for `split=`: set if the split runs and gives the right shapes
    is_provisional: bool = False  # this call changes the model, so the next trial may go differently
    full_gpus: tuple[int, ...] = ()  # set if the split ran out of memory, on these


SplitPlan = RunWhole | Verified | Unverified
