"""Turns one rank's loss under Trainer into the whole batch's.

DDP averages the ranks' gradients, which is right only for a mean over equal counts. So the ranks exchange
the terms of their losses in one small message, and each computes the loss again from the combined terms.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..integrations.transformers import RANK_LOSS
from ..reporting import Finding
from ..script.peers import Peers
from .loss_trace import LossTerm, LossTrace, TermKind


class _SentTerm(NamedTuple):
    """A `LossTerm` without its graph."""

    kind: TermKind
    value: float
    weight: float
    own: float  # the part of the rank's batch that is not repeats


class _PlainLoss(NamedTuple):
    """What the first step showed of a loss that is treated as one term."""

    uses_count: bool
    is_over_labels: bool = False  # a mean over the labels, and not over the samples


class RankLoss:
    """What one Trainer's losses have shown so far. All ranks call `of_whole_batch` together."""

    def __init__(self, advise: Callable[[Finding], None], is_compiled: bool, may_change: bool) -> None:
        """`may_change` says that the script has a hand in the loss, and so may add a term at any step."""
        self._advise, self._is_compiled, self._may_change = advise, is_compiled, may_change
        self.gathers_rows: bool | None = None  # whether the script all-gathers a row for each sample
        self._plain: _PlainLoss | None = None  # once this is known, steps are not traced

    @contextlib.contextmanager
    def tracing(self, trace: LossTrace, labelled: torch.Tensor | None) -> Iterator[None]:
        """`labelled` is the number of labels in this rank's batch."""
        if self._plain is not None and (trace.count is not None or not self._plain.uses_count):
            trace.uses_count = self._plain.uses_count
            if self._plain.is_over_labels and labelled is not None:
                trace.weight = labelled
            yield
            return
        with (
            torch.compiler.set_stance("force_eager") if self._is_compiled else contextlib.nullcontext(),
            trace,
        ):
            yield
        if _are_collectives_traced():
            self.gathers_rows = bool(self.gathers_rows) or trace.gathers_rows

    def _learn(self, trace: LossTrace, terms: Sequence[LossTerm], labelled: torch.Tensor | None) -> None:
        """Tracing takes time on each operation and cannot see into compiled code, so it ends where it can."""
        is_share = trace.uses_count and len(terms) == 1 and terms[0].kind is TermKind.TOTAL
        if is_share and (self._is_compiled or not self._may_change):
            self._plain = _PlainLoss(uses_count=True)
        elif self._is_compiled:
            weights = {float(each.weight) for each in terms if each.kind is TermKind.MEAN}
            is_over_labels = labelled is not None and weights == {float(labelled)}
            self._plain = _PlainLoss(trace.uses_count, is_over_labels)
            has_means_only = all(each.kind is TermKind.MEAN for each in terms)
            if not (has_means_only and (is_over_labels or weights == {trace.batch.samples})):
                problem = "The model is compiled, which hides what the terms of its loss are means over."
                action = "the ranks' losses are weighted as a whole."
                fix = "Leave the model uncompiled."
                self._advise(RANK_LOSS.finding(problem=problem, action=action, fix=fix))

    def of_whole_batch(self, loss: Any, trace: LossTrace, labelled: torch.Tensor | None) -> Any:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return loss
        peers, batch = Peers("prepare"), trace.batch
        terms, formula = trace.terms(loss, peers.size)
        whole = trace.whole_term(loss, peers.size)
        if self._plain is None and loss.requires_grad:
            self._learn(trace, terms, labelled)
        own = 1 - batch.repeats / batch.samples
        sent = [
            _SentTerm(each.kind, float(each.value.detach()), float(each.weight), own)
            for each in (whole, *terms)
        ]
        by_rank = peers.all_gather(sent, "the terms of Trainer's loss")
        if _have_other_terms(by_rank):
            if loss.requires_grad and _have_other_terms([sent for sent in by_rank if sent[0].own]):
                problem = "The ranks' losses have different terms, so the script took a branch by its data."
                action = "each rank's loss is weighted as a whole, by its number of samples."
                fix = (
                    "Compute every term on every rank, as in (errors * mask).sum() / mask.sum().clamp(min=1)."
                )
                self._advise(RANK_LOSS.finding(problem=problem, action=action, fix=fix))
            return self._combined(whole, [sent[0] for sent in by_rank], peers, trace)
        columns = list(zip(*by_rank, strict=True))[1:]
        return formula(
            self._combined(term, column, peers, trace) for term, column in zip(terms, columns, strict=True)
        )

    def _combined(
        self, term: LossTerm, by_rank: Sequence[_SentTerm], peers: Peers, trace: LossTrace
    ) -> torch.Tensor:
        is_equal = len({each.value for each in by_rank}) == 1
        if is_equal and (trace.has_gathered or term.kind is TermKind.DOUBTFUL):
            return term.value  # it is the whole batch's already, or comes from the weights alone
        if term.kind is TermKind.DOUBTFUL and term.value.requires_grad:
            action = "the ranks' values are averaged, as they are without ddpfix."
            self._advise(RANK_LOSS.finding("", term.location, action=action))
        factors = _factors(by_rank)
        total = sum(each.value * factor for each, factor in zip(by_rank, factors, strict=True) if factor)
        value, own = term.value, factors[peers.rank]
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        if not value.requires_grad:
            return torch.full_like(value, total, dtype=dtype)
        # The backward of 0 / 0 would turn a zero gradient into NaN.
        is_undefined = not own and not math.isfinite(by_rank[peers.rank].value)
        return _WholeBatchTerm.apply(value, total, None if is_undefined else own * peers.size)


class _WholeBatchTerm(torch.autograd.Function):
    """The whole batch's value of a term. Its gradient reaches this rank's term, scaled for DDP's average."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, total: float, scale: float | None) -> torch.Tensor:
        ctx.scale = scale
        return torch.full_like(own, total)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        return None if ctx.scale is None else gradient * ctx.scale, None, None


def _have_other_terms(by_rank: Sequence[Sequence[_SentTerm]]) -> bool:
    return len({tuple(each.kind for each in sent) for sent in by_rank}) > 1


def _factors(by_rank: Sequence[_SentTerm]) -> list[float]:
    """What each rank's value is multiplied by, in the sum that gives the whole batch's."""
    if by_rank[0].kind is TermKind.TOTAL:
        return [each.own for each in by_rank]
    weights = [each.weight * each.own for each in by_rank]
    # A count of labels covers all the batches of an optimizer step, and has no repeats in it.
    is_share = by_rank[0].kind is TermKind.LOCAL_SHARE
    total = sum(each.weight for each in by_rank) if is_share else sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


def _are_collectives_traced() -> bool:
    return "has_torch_function" in inspect.unwrap(dist.all_gather).__code__.co_names
