"""From the layout in which transformers saves a model to the layout that the model has in memory.

`save_pretrained` renames, splits and transposes tensors, and `from_pretrained` undoes that. The rules are
transformers' own, and are looked up from the model's classes. Nothing from the file chooses them.
"""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from ..reporting.warning import warn
from .files import File
from .matching import AVERAGED, ModelEntries, unwrapped


class Converted(NamedTuple):
    """A file's weights under the names and shapes that the model uses."""

    weights: Mapping[str, Any]
    origins: dict[str, list[str]]  # for each name that the conversion made, the file's keys that went into it

    def saved_as(self, name: str) -> list[str]:
        return self.origins.get(name, [name])


class _Target(NamedTuple):
    """Where one saved tensor goes, and the pattern of the converter that takes it there, if one does."""

    name: str
    pattern: str | None = None


def convert(entries: ModelEntries, weights: Mapping[str, Any], file: File) -> Converted:
    """The weights in the model's layout. Those of a plain `state_dict()` stay as they are."""
    as_saved = Converted(weights, {})
    models = [*_outermost_pretrained(entries.modules)]
    if not models:
        return as_saved
    fit = entries.fit(weights)
    # Some conversions change values and keep the names, so the keys alone cannot always decide.
    is_from_save_pretrained = file.sibling("config.json").path.is_file()
    if fit[0] == len(weights) and not is_from_save_pretrained:
        return as_saved
    converted = as_saved
    try:
        if len(models) > 1:  # a key that fits two of them goes to the one that has most of the file
            models.sort(key=lambda each: -len(_convert_for(each[1], each[0], as_saved, file).origins))
        for path, model in models:
            converted = _convert_for(model, path, converted, file)
    except (AttributeError, ImportError, TypeError) as error:  # the conversion is not a public interface
        warn(
            f"ddpfix: cannot use this version of transformers to convert {file.name} ({error}), so its "
            "tensors are read as they are. If save_pretrained wrote it, use from_pretrained."
        )
        return as_saved
    new_fit = entries.fit(converted.weights)
    return converted if new_fit > fit or (new_fit == fit and is_from_save_pretrained) else as_saved


def _outermost_pretrained(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    # If the model is built on transformers, then this is imported already.
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found: list[str] = []
    for path, module in modules.items():
        prefix = f"{path}." if path else ""
        if isinstance(module, pretrained) and not prefix.startswith(tuple(found)):
            found.append(prefix)
            yield unwrapped(prefix), module


def _convert_for(model: Any, path: str, given: Converted, file: File) -> Converted:
    """Convert the tensors that belong to one transformers model. They keep the prefix that they had."""
    names = {
        key: unwrapped(key)
        for key, value in given.weights.items()
        if isinstance(value, torch.Tensor) and key not in given.origins
    }
    state = dict.fromkeys(map(unwrapped, model.state_dict()), True)
    # The file may be from the user's own class, a LightningModule, or the same model with a head.
    firsts = (name.partition(".")[0] + "." for name in names.values())
    holders = [path, "", "model.", *(first for first in firsts if not AVERAGED.search(first))]
    prefixes = [*dict.fromkeys(holders), *(f"{each}{model.base_model_prefix}." for each in (path, "model."))]
    rules = _Transforms if find_spec("transformers.conversion_mapping") else _Renamings
    choices = []
    for prefix in prefixes:
        inner = {key: name.removeprefix(prefix) for key, name in names.items() if name.startswith(prefix)}
        if inner:
            conversion = rules(model, state)  # a new one each time, since some rules remember earlier keys
            choices.append((conversion.targets(inner), prefix, conversion))
    if not choices:
        return given
    targets, prefix, conversion = max(choices, key=lambda choice: len(choice[0]))

    groups: dict[str, dict[str, _Target]] = {}
    for key, target in targets.items():
        groups.setdefault(target.name, {})[key] = target
    weights = {key: value for key, value in given.weights.items() if key not in targets}
    origins = dict(given.origins)
    for name, group in groups.items():
        parts = {key: target.pattern for key, target in group.items() if target.pattern is not None}
        if parts and isinstance(conversion, _Transforms):
            try:
                made = conversion.apply(name, parts, given.weights)
            except Exception as error:  # each operation fails in its own way on a wrong shape or count
                detail = str(error).partition("\n")[0]
                raise file.error(
                    f"transformers cannot make {name} from {next(iter(parts))} and the tensors that go "
                    f"with it ({detail}).",
                    "Some are missing or have the wrong shape. Check the model's configuration.",
                ) from None
            keys = [*parts]
        else:
            keys = [min(group, key=lambda key: (names[key] != prefix + name, len(key)))]
            made = {name: given.weights[keys[0]]}
        for made_name, tensor in made.items():
            weights[prefix + made_name], origins[prefix + made_name] = tensor, keys
    return Converted(weights, origins)


class _Renamings:
    """transformers 4's conversion, which only renames. The first pattern that matches a key is used."""

    def __init__(self, model: Any, state: Mapping[str, bool]) -> None:
        self._model, self._state = model, state

    def targets(self, names: Mapping[str, str]) -> dict[str, _Target]:
        """For each key that belongs to the model, where it goes."""
        patterns = getattr(self._model, "_checkpoint_conversion_mapping", None) or {}
        found = {}
        for key, name in names.items():
            renamed = (re.sub(old, new, name) for old, new in patterns.items() if re.search(old, name))
            if fitting := [each for each in (next(renamed, name), name) if each in self._state]:
                found[key] = _Target(fitting[0])
        return found


class _Transforms:
    """transformers 5's conversion, in the steps of its `convert_and_load_state_dict_in_model`.

    That function is not called, because it replaces the model's parameters one by one as it goes.
    """

    def __init__(self, model: Any, state: Mapping[str, bool]) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._state, self._library = model, state, core_model_loading
        rules = conversion_mapping.get_model_conversion_mapping(model)
        for rule in rules:
            if scope := getattr(rule, "scope_prefix", None):  # a child's path, which may be through a wrapper
                rule.scope_prefix = unwrapped(f"{scope}.").removesuffix(".")
        self._renamings = [each for each in rules if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, core_model_loading.WeightConverter)]

    def targets(self, names: Mapping[str, str]) -> dict[str, _Target]:
        """For each key that belongs to the model, where it goes. Experts are in numerical order."""
        rename, base = self._library.rename_source_key, self._model.base_model_prefix
        found = {}
        for key in sorted(names, key=lambda key: self._library.dot_natural_key(names[key])):
            target = _Target(*rename(names[key], self._renamings, self._converters, base, self._state))
            if target.name not in self._state:
                target = _Target(*rename(names[key], [], [], base, self._state))
            if target.name in self._state:
                found[key] = target
        return found

    def apply(self, name: str, parts: Mapping[str, str], weights: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors that a converter makes of `parts`, which gives the pattern that each key matched."""
        first = next(iter(parts.values()))
        converter = copy.deepcopy([each for each in self._converters if first in each.source_patterns][-1])
        for key, pattern in parts.items():
            converter.add_tensor(name, key, pattern, weights[key])
        made = converter.convert(name, model=self._model, config=self._model.config)
        if isinstance(made, tuple):  # transformers 5.0 also returns a log of errors, which is None here
            made = made[0]
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
