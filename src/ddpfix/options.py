"""The arguments of `prepare`, and the checks on them."""

import difflib
import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

STRATEGIES = ("auto", "ddp", "dp", "none")
NAMED_JOINS = ("first", "mean", "sum")


@dataclass(frozen=True)
class Options:
    """The checked arguments of one `prepare` call. They do not change afterwards.

    `split` gives an argument's batch dimension, or None to copy it. `gather` gives an output's batch
    dimension, or one of `NAMED_JOINS`. `ddp_kwargs` holds the remaining keywords, which are DDP's.
    """

    strategy: str = "auto"
    device_ids: tuple[int, ...] | None = None
    split: Mapping[str, int | None] = field(default_factory=dict)
    gather: Mapping[str, int | str] = field(default_factory=dict)
    skip: frozenset[str] = frozenset()
    strict: bool = False
    sync_batch_norm: bool = False
    ddp_kwargs: dict[str, Any] = field(default_factory=dict)


def check_module(model: object, function: str) -> None:
    if isinstance(model, nn.Module):
        return
    if isinstance(model, type):
        got, remedy = f"the class {model.__name__}", f"Make one first: {model.__name__}(...)."
    elif isinstance(model, Mapping):
        got, remedy = "a mapping", "Load a state dict into its model, and pass the model."
    else:
        got, remedy = f"an object of type {type(model).__name__}", "Pass the network itself."
    raise TypeError(f"ddpfix.{function}: `model` must be a torch.nn.Module, not {got}. {remedy}")


def checked_strategy(strategy: object) -> str:
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ValueError(f"ddpfix.prepare: unknown strategy {strategy!r}. {_choices(strategy, STRATEGIES)}")
    return strategy


def checked_skip(skip: object, known: Collection[str]) -> frozenset[str]:
    names = [skip] if isinstance(skip, str) else skip
    if not isinstance(names, Iterable):
        raise TypeError(f"ddpfix.prepare: `skip` takes names, such as ('dtype-probe',), not {skip!r}.")
    names = list(names)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"ddpfix.prepare: `skip` has no patch named {name!r}. {_choices(name, known)}")
    return frozenset(names)


def checked_device_ids(device_ids: object, strategy: str) -> tuple[int, ...] | None:
    if device_ids is None:
        return None
    if not isinstance(device_ids, list | tuple | range) or not device_ids:
        raise TypeError(f"ddpfix.prepare: `device_ids` takes a list, such as [0, 1], not {device_ids!r}.")
    if strategy == "none":
        raise ValueError('ddpfix.prepare: strategy="none" moves nothing. Leave `device_ids` out.')
    indices = tuple(map(_gpu_index, device_ids))
    count = torch.cuda.device_count()
    for index in indices:
        if not 0 <= index < count:
            raise ValueError(
                f"ddpfix.prepare: `device_ids` names GPU {index}, but this process sees {count} GPU(s). "
                "Leave `device_ids` out to use those that exist, or check CUDA_VISIBLE_DEVICES."
            )
    if len(set(indices)) < len(indices):
        raise ValueError(f"ddpfix.prepare: `device_ids` names a GPU twice: {indices}. Name each once.")
    return indices


def _gpu_index(device: object) -> int:
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind == "cuda" and not index:
        return torch.cuda.current_device() if torch.cuda.is_available() else 0
    if kind != "cuda" or not index.lstrip("-").isdigit():
        raise ValueError(f"ddpfix.prepare: `device_ids` takes GPUs, such as 0 or 'cuda:0', not {device!r}.")
    return int(index)


def checked_split(split: object, model: nn.Module) -> dict[str, int | None]:
    overrides = _overrides("split", split, "{'x': 1, 'adjacency': None}")
    for name, dim in overrides.items():
        if dim is not None and type(dim) is not int:
            raise ValueError(
                f"ddpfix.prepare: split[{name!r}] is {dim!r}. Give the batch dimension, or None to copy it."
            )
    try:
        parameters = inspect.signature(model.forward).parameters
    except (TypeError, ValueError):
        return overrides
    if all(each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values()):
        for name in overrides:
            if name.partition(".")[0] not in parameters:
                raise ValueError(
                    f"ddpfix.prepare: `split` names {name!r}, which is not an argument of "
                    f"{type(model).__name__}.forward. {_choices(name, parameters)}"
                )
    return overrides


def checked_gather(gather: object) -> dict[str, int | str]:
    overrides = _overrides("gather", gather, "{'loss': 'sum', 'hidden': 1}")
    for name, how in overrides.items():
        if type(how) is not int and how not in NAMED_JOINS:
            raise ValueError(
                f"ddpfix.prepare: gather[{name!r}] is {how!r}. Give the batch dimension, or a name. "
                + _choices(how, NAMED_JOINS)
            )
    return overrides


def _overrides(argument: str, given: object, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"ddpfix.prepare: `{argument}` takes a mapping, such as {example}, not {given!r}.")
    return {str(name): value for name, value in given.items()}


def _choices(given: object, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(given).lower(), known, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are {', '.join(map(repr, known))}."
