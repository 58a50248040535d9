"""The three things that can be decided about a kind of call."""

import enum
from collections.abc import Container, Mapping
from dataclasses import dataclass

from ..replicas.replica import ALL_PATHS
from ..reporting import Finding, Location
from .gather.learned import GatherRules


@dataclass(frozen=True)
class RunWhole:
    """Splitting would change the result, so the model itself runs the call on the first GPU."""

    reason: str
    path: str = ""  # of the result or the write that `reason` is about
    location: Location | None = None
    override: Mapping[str, int | None] | None = None  # a `split=` that passed the trial
    is_provisional: bool = False  # this call changes the model, so the next trial may go differently


@dataclass(frozen=True)
class Verified:
    """A trial gave the one-device result, and learned how to gather it."""

    rules: GatherRules
    needs_trace: bool  # some scalar is gathered at its reductions
    written_tensors: frozenset[str]  # the paths of the tensors that forward writes in place
    written_paths: tuple[str, ...]  # the paths of all that forward writes
    stock_faults: tuple[Finding, ...]  # what stock DataParallel would have got wrong
    draws_on_host: bool = False  # forward draws random numbers there, once for the whole batch
    inputs_given_gradients: tuple[int, ...] = ()  # forward calls `requires_grad_()` on these
    notes: tuple[str, ...] = ()


class Basis(enum.Enum):
    """Why a call is split although no trial has verified it."""

    UNTRIED = enum.auto()  # `split=` names everything, or `skip=` turns the trial off
    OVERRIDE = enum.auto()  # the trial did not pass, but `split=` names everything
    INCONCLUSIVE = enum.auto()  # the trial could not tell, and the user is warned
    FORWARD_RAISES = enum.auto()  # the split is not the cause, and the real call will raise the error


@dataclass(frozen=True)
class Unverified:
    """The call is split, and its results are gathered by their shapes."""

    basis: Basis
    reason: str = ""  # for `INCONCLUSIVE`
    is_provisional: bool = False  # as in `RunWhole`
    has_run: bool = False
    written_tensors: Container[str] = ALL_PATHS  # known once it has run


SplitPlan = RunWhole | Verified | Unverified
