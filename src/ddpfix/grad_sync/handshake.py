"""The ranks agree on which models they train and on their parameters, then make new weights equal."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..comm import collectives
from ..comm.channel import Channel
from ..reporting import Finding
from ..reporting.wording import listed
from . import buffers
from .model_state import ModelState
from .param_table import Description, first_difference
from .rules import LATE_BROADCAST


class Offer(NamedTuple):
    """One model, as one rank has it."""

    is_needed: bool  # it trains now. The others are only offered, so that a branch can reach them later.
    parameters: list[Description]
    buffers: list[Description]
    unequal: list[str]
    checksums: dict[str, int]


Agreement = list[tuple[ModelState, list[Offer]]]  # with each rank's offer


def agree(
    known: Sequence[ModelState],
    new: Sequence[ModelState],
    needed: Sequence[ModelState],
    channel: Channel,
    occasion: str,
) -> Agreement:
    """Raises on every rank if the models differ."""
    own = [[_offer(member, member in needed) for member in members] for members in (known, new)]
    offers = channel.gather(own, occasion)
    agreement = [(member, [each[0][position] for each in offers]) for position, member in enumerate(known)]
    candidates = [each[1] for each in offers]
    if any(_shapes(each) != _shapes(candidates[0]) for each in candidates):
        new = [member for member in new if member in needed]
        candidates = [[offer for offer in each if offer.is_needed] for each in candidates]
    for rank, each in zip(channel.ranks, candidates, strict=True):
        if len(each) != len(candidates[0]):
            raise RuntimeError(
                f"ddpfix: rank {channel.ranks[0]} begins to train {len(candidates[0])} prepared model(s) "
                f"here, and rank {rank} begins to train {len(each)}. Prepare the same models on every rank, "
                "in one order. A model that only one rank trains has to stay unprepared."
            )
    agreement += [(member, [each[position] for each in candidates]) for position, member in enumerate(new)]
    for member, by_rank in agreement:
        if difference := first_difference([offer.parameters for offer in by_rank], channel.ranks):
            raise RuntimeError(
                f"ddpfix: the ranks built different {member.terms.reporter.model_name} models: {difference}. "
                "Build and change the model in the same way on every rank. A size that comes from the data, "
                "such as a vocabulary, has to come from all of it and not from one rank's share."
            )
    return agreement


def sync_module_states(member: ModelState, offers: list[Offer], channel: Channel) -> list[Finding]:
    """Give every rank the first one's new weights."""
    params, settings, root = member.params, member.terms.settings, member.root()
    unequal = {name for offer in offers for name in offer.unequal} if settings.broadcasts_weights else set()
    pairs = zip(params.names, params.parameters, strict=True)
    tensors: list[torch.Tensor] = [
        each for name, each in pairs if name in unequal and collectives.is_plain(each)
    ]
    is_first = member.slot is None and settings.broadcasts_weights
    if root is not None and settings.broadcasts_first_buffers and (is_first or unequal):
        named = buffers.named_buffers(root)
        tensors += [named[name] for name in buffers.in_common([offer.buffers for offer in offers])]
    device = params.device if params.parameters or not tensors else tensors[0].device
    collectives.broadcast(tensors, 0, member.terms.group, device)
    member.unequal, member.needs_handshake = set(), False
    used = [
        name
        for name in sorted(unequal)
        if len({offer.checksums[name] for offer in offers if name in offer.checksums}) > 1
    ]
    if not used:
        return []
    problem = f"{listed(used)} differed between ranks during a forward. {LATE_BROADCAST.why}"
    action = f"every rank now has the weights of rank {channel.ranks[0]}."
    return [LATE_BROADCAST.finding(problem=problem, action=action, parameters=used)]


def _offer(member: ModelState, is_needed: bool) -> Offer:
    params, root = member.params, member.root()
    about = dict(zip(params.names, params.descriptions, strict=True))
    used = {
        name: parameter
        for name, parameter in zip(params.names, params.parameters, strict=True)
        if member.is_syncing and name in member.unequal and collectives.is_plain(parameter)
    }
    return Offer(
        is_needed,
        [about[name] for name in params.declared],
        [] if root is None else buffers.describe(buffers.named_buffers(root)),
        sorted(member.unequal),
        dict(zip(used, collectives.checksums(list(used.values())), strict=True)),
    )


def _shapes(offers: list[Offer]) -> list[list[Description]]:
    return [sorted(offer.parameters) for offer in offers]
