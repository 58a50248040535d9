"""Has a trial's chunks settle near-ties as the whole batch did.

Some kernels round differently at another batch size even with `exact_sums.py`. Behind `argmax`, `topk` or a
threshold, that can give another prediction or another expert, and so a large difference that the split did
not cause. A chunk therefore takes the whole batch's choice wherever its own scores make that choice as good,
to within rounding. A weak dependence on the batch looks the same, so the trial checks the earlier layers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...reporting import calling_line
from ...torch_private.modules import is_transformed
from ..closeness import MASKED

# By function: the position of its `dim`, and the default.
_SELECTIONS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median"), (1, None)),
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
}
_THRESHOLDS = frozenset("gt ge lt le __gt__ __ge__ __lt__ __le__ round floor ceil trunc sign".split())
_MAX_RECORDED = 2**27  # elements, on the host


@dataclass
class _Choice:
    """What one operation chose with the whole batch."""

    chosen: torch.Tensor
    options: int  # how many there were to choose from
    # By sample: where its rows begin. Samples may differ in length, so each chunk fills in the next one's.
    offsets: dict[int, int] = field(default_factory=lambda: {0: 0})


class Choices:
    """For one run. `samples` is its part of the batch, and `whole` the run that had all of it."""

    def __init__(self, samples: range, whole: "Choices | None") -> None:
        self._samples, self._whole = samples, whole
        self._recorded: dict[Hashable, list[_Choice]] = defaultdict(list)  # by function and line
        self._turns: dict[Hashable, int] = defaultdict(int)
        self._room = _MAX_RECORDED
        self.has_flipped = False  # it has taken a choice that its own scores rank lower

    def settle(
        self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any, tolerance: float
    ) -> Any:
        """The operation's result. In a chunk, it may have some of the whole batch's choices."""
        name = getattr(func, "__name__", "")
        if (name not in _SELECTIONS and name not in _THRESHOLDS) or not args or not _is_scores(args[0]):
            return result
        # A threshold that is a tensor may come from the batch, as a median does, and that has to show.
        if any(isinstance(each, torch.Tensor | tuple) for each in (*args[1:], *kwargs.values())):
            return result
        if name in _THRESHOLDS:
            return self._step(name, lambda x: func(x, *args[1:], **kwargs), args[0], result, tolerance)
        position, default = _SELECTIONS[name]
        dim = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("axis", default))
        if type(dim) is not int:
            return result
        is_ordered = kwargs.get("sorted", args[4] if len(args) > 4 else True)
        return self._select(name, args[0], dim % args[0].dim(), result, tolerance, is_ordered)

    def _step(
        self, name: str, step: Callable[..., Any], scores: torch.Tensor, own: torch.Tensor, tolerance: float
    ) -> torch.Tensor:
        if (theirs := self._of_whole(name, own, None, 0)) is None:
            return own
        scores = scores.detach()
        margin = _margin(scores, scores, tolerance)
        below, above, wanted = (
            each.float() for each in (step(scores - margin), step(scores + margin), theirs)
        )
        is_near = ((wanted - below) * (wanted - above) <= 0) & ((wanted - own.float()).abs() <= 1)
        self.has_flipped |= bool((is_near & (theirs != own)).any())
        return torch.where(is_near, theirs, own)

    def _select(
        self, name: str, scores: torch.Tensor, dim: int, result: Any, tolerance: float, is_ordered: bool
    ) -> Any:
        indices = result if isinstance(result, torch.Tensor) else result[1]
        own = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
        if (theirs := self._of_whole(name, own, dim, scores.shape[dim])) is None:
            return result
        best, other = (scores.detach().gather(dim, each) for each in (own, theirs))
        if not is_ordered:
            best, other = best.sort(dim)[0], other.sort(dim)[0]
        is_near = (best == other) | ((best - other).abs() <= _margin(scores.detach(), best, tolerance))
        is_taken = is_near.all(dim, keepdim=True)
        self.has_flipped |= bool((is_taken & (best != other)).any())
        chosen = torch.where(is_taken, theirs, own)
        if isinstance(result, torch.Tensor):
            return chosen.reshape(indices.shape)
        return type(result)([each.reshape(indices.shape) for each in (scores.gather(dim, chosen), chosen)])

    def _of_whole(self, name: str, own: torch.Tensor, dim: int | None, options: int) -> torch.Tensor | None:
        """What the whole batch chose for this chunk's rows, if that is something else."""
        site = name, calling_line()
        if self._whole is None:
            self._room -= own.numel()
            if self._room >= 0:
                self._recorded[site].append(_Choice(own.detach().cpu(), options))
            return None
        turn, recorded = self._turns[site], self._whole._recorded.get(site, [])
        self._turns[site] += 1
        if turn >= len(recorded) or recorded[turn].options != options:
            return None
        on_host = own.detach().cpu()
        parts = self._parts_of(recorded[turn], on_host, dim, len(self._whole._samples))
        theirs = max(parts, key=lambda part: int((part == on_host).sum()), default=on_host)
        return None if torch.equal(theirs, on_host) else theirs.to(own.device)

    def _parts_of(
        self, choice: _Choice, own: torch.Tensor, dim: int | None, batch: int
    ) -> list[torch.Tensor]:
        """The rows that may be this chunk's: a block of them, or some of each step if time comes first."""
        whole, samples = choice.chosen, self._samples
        if whole.dim() != own.dim() or whole.dtype != own.dtype:
            return []
        shorter = [each for each in range(own.dim()) if own.shape[each] != whole.shape[each]]
        # With equal shapes, the scores were reduced over the batch. Along `dim`, the samples compete.
        if len(shorter) != 1 or shorter[0] == dim:
            return []
        along, parts = shorter[0], []
        start, length = choice.offsets.get(samples.start, 0), own.shape[along]
        choice.offsets[samples.stop] = start + length
        if start + length <= whole.shape[along]:
            parts.append(whole.narrow(along, start, length))
        if whole.shape[along] % batch == 0 and whole.shape[along] // batch * len(samples) == length:
            steps = whole.unflatten(along, (-1, batch)).narrow(along + 1, samples.start, len(samples))
            parts.append(steps.flatten(along, along + 1))
        return parts


def _is_scores(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested or value.layout is not torch.strided:
        return False
    return (
        value.is_floating_point()
        and value.numel() > 0 < value.dim()
        and value.is_cuda
        and not is_transformed()
    )


def _margin(scores: torch.Tensor, values: torch.Tensor, tolerance: float) -> torch.Tensor:
    """How far rounding may move `values`. It goes by the scores' range, since an offset decides nothing."""
    is_masked = ~(scores.abs() < MASKED)
    spread = scores.masked_fill(is_masked, -MASKED).max() - scores.masked_fill(is_masked, MASKED).min()
    sizes = values.abs().nan_to_num(0, 0)
    return tolerance * spread.clamp(min=0) + 2 * torch.finfo(scores.dtype).eps * sizes
