"""Makes weights equal that a layer has initialised from its rank's own batch, as ActNorm does."""

from collections.abc import Mapping

import torch
from torch import nn

from ...comm import collectives
from ...comm.channel import END_OF_BACKWARD, Channel
from ...reporting import Finding
from ...reporting.wording import listed
from ..monitors import Step
from ..param_table import ParamTable, common_module
from .rules import INITIALISED_IN_FORWARD


class Initialisation:
    """Compares each weight once, when it first gets a gradient: a layer has initialised itself by then.

    That is before any optimizer has stepped on it, so a broadcast loses nothing that was learned.
    """

    def __init__(self) -> None:
        self._at_first_call: dict[str, int] | None = None  # checksums
        self._at_first_gradient: dict[str, int] | None = None  # if that came under `no_sync`
        self._compared: set[str] = set()
        self._last_gradients: tuple[list[str], bytes] = [], b""

    def pre_call(self, params: ParamTable) -> None:
        """Once the ranks have agreed on the model. What the script wrote before is no initialisation."""
        if self._at_first_call is None:
            self._at_first_call = _checksums(dict(zip(params.names, params.parameters, strict=True)))

    def post_pass_without_exchange(self, params: ParamTable) -> None:
        """Nor is what it writes after the first gradient, as SAM does: it will undo that on each rank."""
        if self._at_first_gradient is None and not self._compared:
            pairs = zip(params.names, params.parameters, strict=True)
            self._at_first_gradient = _checksums(
                {name: each for name, each in pairs if each.grad is not None}
            )

    def synchronize(self, step: Step, channel: Channel, is_wanted: bool) -> list[Finding]:
        """All ranks call it. It is a collective on the first step, and when a new layer has been used.

        That holds whether or not the repair `is_wanted`, since `skip=` may differ between ranks.
        """
        params = step.params
        if (params.names, step.gradients) == self._last_gradients:
            return []
        self._last_gradients = params.names, step.gradients
        has_gradient = {name for name, kind in zip(params.names, step.gradients, strict=True) if kind}
        new = set(params.names) if step.number == 1 else has_gradient - self._compared
        self._compared |= has_gradient
        if not new:
            return []
        new -= rescaled_by_forward(step.root)
        pairs = zip(params.names, params.parameters, strict=True)
        weights = {
            name: each
            for name, each in pairs
            if is_wanted and name in new and (name in has_gradient or not each.requires_grad)
        }
        before, after = self._at_first_call or {}, self._at_first_gradient or {}
        own = {name: (before.get(name), after.get(name, now)) for name, now in _checksums(weights).items()}
        gathered = channel.all_gather(own, "the checksums of weights that begin to train", END_OF_BACKWARD)
        by_source: dict[int, list[str]] = {}
        for name in sorted(set(own).intersection(*gathered)):
            earlier, now = zip(*(each[name] for each in gathered), strict=True)
            if len(set(now)) > 1 and len(set(earlier) - {None}) <= 1:
                # The first rank may not have run the layer yet.
                source = next(rank for rank, value in enumerate(now) if value not in earlier)
                by_source.setdefault(source, []).append(name)
        findings = []
        for source, names in by_source.items():
            tensors = [weights[name] for name in names]
            collectives.broadcast(tensors, source, channel.group, params.device, "initialised weights")
            findings.append(
                INITIALISED_IN_FORWARD.finding(
                    common_module(names),
                    problem=f"Each rank set {listed(names)} in its own way. {INITIALISED_IN_FORWARD.why}",
                    action=f"all ranks now have the values of rank {channel.ranks[source]}.",
                    parameters=names,
                )
            )
        return findings


def rescaled_by_forward(root: nn.Module) -> set[str]:
    """The weights of embeddings with `max_norm`, which every forward writes."""
    return {
        f"{path}.weight".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    }


def _checksums(weights: Mapping[str, torch.Tensor]) -> dict[str, int]:
    plain = {name: each for name, each in weights.items() if collectives.is_plain(each)}
    return dict(zip(plain, collectives.checksums(list(plain.values())), strict=True))
