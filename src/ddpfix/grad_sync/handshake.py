"""The ranks agree on which models they train and on their parameters, then make new weights equal.

This is the work of DDP's constructor. It runs again whenever a model's parameters have changed.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import collectives
from ..comm.channel import Channel
from ..reporting import Finding
from ..reporting.wording import listed
from . import buffers
from .early_copies import COPIED_BEFORE_BROADCAST, OverwrittenWeight
from .param_table import ParamTable, TensorSpec, first_difference
from .phase import Phase
from .rules import LATE_BROADCAST

if TYPE_CHECKING:
    from .model_state import ModelState


class Handshake:
    """How far the ranks have agreed on one model. Only this file changes it."""

    def __init__(self, params: ParamTable) -> None:
        self.model_id: int | None = None  # the same on all ranks of the group, from the first handshake on
        self.is_pending = True  # this rank has parameters that the others have not compared yet
        self.unsynced = set(params.names)  # the weights that are not known to be equal on all ranks
        self.overwritten: OverwrittenWeight | None = None  # by the first broadcast

    def parameters_changed(self, old: ParamTable, new: ParamTable) -> None:
        """A parameter that was only cast or moved keeps its values, so it needs no broadcast."""
        known = {(id(each), spec.shape) for each, spec in zip(old.parameters, old.specs, strict=True)}
        for parameter, spec in zip(new.parameters, new.specs, strict=True):
            if (id(parameter), spec.shape) not in known:
                self.unsynced.add(spec.name)
        self.unsynced &= set(new.names)
        self.is_pending = True

    def complete(self, unused_ids: Iterator[int]) -> int:
        """Returns the model's id, which is the next unused one after its first handshake."""
        self.unsynced, self.is_pending = set(), False
        if self.model_id is None:
            self.model_id = next(unused_ids)
        return self.model_id


class ModelSpec(NamedTuple):
    """One model, as one rank has it."""

    is_needed: (
        bool  # it trains now. The others are included so that a branch on one rank can reach them later.
    )
    parameters: list[TensorSpec]
    buffers: list[TensorSpec]
    unsynced: list[str]
    checksums: dict[str, int]  # of the unsynced weights that this step has used already


MatchedModels = list[tuple["ModelState", list[ModelSpec]]]  # this rank's models, with each rank's spec


def match_models(
    changed: Sequence["ModelState"],
    new: Sequence["ModelState"],
    needed: Sequence["ModelState"],
    channel: Channel,
    where: str,
) -> MatchedModels:
    """Pair this rank's models with those of the others, and raise on every rank if they differ.

    `changed` have ids, and all ranks give the same ones. `new` have none yet, and are paired by position.
    """
    own = [[_spec_of(model, model in needed) for model in models] for models in (changed, new)]
    gathered = channel.all_gather(own, "the parameters of new or changed models", where)
    changed_specs, new_specs = [each[0] for each in gathered], [each[1] for each in gathered]
    if any(_parameters_of(each) != _parameters_of(new_specs[0]) for each in new_specs):
        # Some rank has prepared a model that another has not. That is allowed until the model trains.
        new = [model for model in new if model in needed]
        new_specs = [[spec for spec in each if spec.is_needed] for each in new_specs]
    for rank, each in zip(channel.ranks, new_specs, strict=True):
        if len(each) != len(new_specs[0]):
            raise RuntimeError(
                f"ddpfix: rank {channel.ranks[0]} begins to train {len(new_specs[0])} prepared model(s) "
                f"here, and rank {rank} begins to train {len(each)}. Prepare the same models on every rank, "
                "in one order. A model that only one rank trains has to stay unprepared."
            )
    matched = [
        (model, [each[position] for each in specs])
        for models, specs in ((changed, changed_specs), (new, new_specs))
        for position, model in enumerate(models)
    ]
    for model, by_rank in matched:
        if difference := first_difference([spec.parameters for spec in by_rank], channel.ranks):
            raise RuntimeError(
                f"ddpfix: the ranks built different {model.config.reporter.model_name} models: {difference}. "
                "Build and change the model in the same way on every rank. A size that comes from the data, "
                "such as a vocabulary, has to come from all of it and not from one rank's share."
            )
    return matched


def sync_module_states(model: "ModelState", specs: list[ModelSpec], channel: Channel) -> list[Finding]:
    """Broadcast from the first rank every weight that is new on any rank, and the buffers with them."""
    params, settings, root = model.params, model.config.settings, model.root()
    unsynced = {name for spec in specs for name in spec.unsynced} if settings.broadcasts_weights else set()
    pairs = zip(params.names, params.parameters, strict=True)
    tensors: list[torch.Tensor] = [
        each for name, each in pairs if name in unsynced and collectives.can_broadcast(each)
    ]
    is_first = model.handshake.model_id is None and settings.broadcasts_weights
    if root is not None and settings.broadcasts_first_buffers and (is_first or unsynced):
        named = buffers.named_buffers(root)
        tensors += [named[name] for name in buffers.in_common([spec.buffers for spec in specs])]
    device = params.device if params.parameters or not tensors else tensors[0].device
    may_change = is_first and channel.rank > 0 and COPIED_BEFORE_BROADCAST.name not in model.config.skip
    pairs = zip(params.names, params.parameters, strict=True)
    watched = {name: each for name, each in pairs if may_change and collectives.is_plain(each)}
    before = collectives.checksums(list(watched.values()))
    collectives.broadcast(tensors, 0, model.config.group, device, f"{model.label()}, new weights")
    if may_change:
        model.handshake.overwritten = OverwrittenWeight.find(watched, before)
    used = [
        name
        for name in sorted(unsynced)
        if len({spec.checksums[name] for spec in specs if name in spec.checksums}) > 1
    ]
    if not used:
        return []
    problem = f"{listed(used)} differed between ranks during a forward. {LATE_BROADCAST.why}"
    action = f"every rank now has the weights of rank {channel.ranks[0]}."
    return [LATE_BROADCAST.finding(problem=problem, action=action, parameters=used)]


def _spec_of(model: "ModelState", is_needed: bool) -> ModelSpec:
    params, root, unsynced = model.params, model.root(), model.handshake.unsynced
    specs = dict(zip(params.names, params.specs, strict=True))
    used = {
        name: parameter
        for name, parameter in zip(params.names, params.parameters, strict=True)
        if model.phase is Phase.BACKWARD and name in unsynced and collectives.is_plain(parameter)
    }
    return ModelSpec(
        is_needed,
        [specs[name] for name in params.registration_order],
        [] if root is None else buffers.specs_of(buffers.named_buffers(root)),
        sorted(unsynced),
        dict(zip(used, collectives.checksums(list(used.values())), strict=True)),
    )


def _parameters_of(specs: list[ModelSpec]) -> list[list[TensorSpec]]:
    return [sorted(spec.parameters) for spec in specs]
