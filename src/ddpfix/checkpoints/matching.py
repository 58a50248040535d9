"""Which key of a file belongs to which key of the model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import product, takewhile
from typing import Any

import torch
from torch import nn

from ..torch_private.modules import COMPILED_CHILD
from ..torch_private.state_dicts import is_weight_norm

AVERAGED = re.compile(r"(^|[\W_])(ema|swa)($|[\W_])", re.IGNORECASE)
_WRAPPERS = ("module", COMPILED_CHILD)  # what DataParallel, DDP and torch.compile add to a key
_MAX_HOLDERS = 3  # how many levels deep a backbone is looked for
_OTHER_SPELLING = {"weight": "gamma", "bias": "beta", "gamma": "weight", "beta": "bias"}


class ModelEntries:
    """The entries of a model's state dict, and the other names under which a file may hold each.

    `state` holds the model's own tensors, not copies. Nothing here changes them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.state = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        names = (getattr(module, "base_model_prefix", None) for module in self.modules.values())
        self.base_names = [*dict.fromkeys(["bert", *(name for name in names if name and type(name) is str)])]
        self._exact = {key: key for key in self.state}
        for key in self.state:
            if other := self._other_spelling(key):
                self._exact.setdefault(other, key)
        # A model may have a real child named `module`. Keys that differ by it alone need their exact name.
        counts = Counter(map(unwrapped, self._exact))
        self._loose = {
            unwrapped(name): key for name, key in self._exact.items() if counts[unwrapped(name)] == 1
        }

    def owner(self, key: str) -> nn.Module | None:
        return self.modules.get(key.rpartition(".")[0])

    def is_in_base_model(self, key: str) -> bool:
        return unwrapped(key).partition(".")[0] in self.base_names

    def matches(self, weights: Mapping[str, Any]) -> dict[str, dict[str, str]]:
        """The file's key for each of the model's, under the path of the child that the file is for.

        The path is empty for the model itself. There are several only if several children fit equally.
        """
        by_name = self._match_by_name(weights)
        if 2 * len(by_name) > len(weights):
            return {"": by_name}
        return self._match_children(weights, to_beat=len(by_name)) or {"": by_name}

    def fit(self, weights: Mapping[str, Any]) -> tuple[int, int]:
        """How many of the model's keys the weights have with the right shape, and how many at all."""
        matched = next(iter(self.matches(weights).values()))
        return sum(same_shape(self.state[key], weights[name]) for key, name in matched.items()), len(matched)

    def _other_spelling(self, key: str) -> str | None:
        """The name that an older or newer version of the same layer gives this entry."""
        path, dot, leaf = key.rpartition(".")
        if leaf in _OTHER_SPELLING and _is_layer_norm(self.owner(key)):
            return path + dot + _OTHER_SPELLING[leaf]
        if is_weight_norm(self.owner(key)):
            return re.sub(r"parametrizations\.(\w+)\.original([01])$", _as_old_weight_norm, key)
        if leaf.endswith(("_g", "_v")) and all(key[:-1] + part in self.state for part in "gv"):
            return f"{path}{dot}parametrizations.{leaf[:-2]}.original{'gv'.index(leaf[-1])}"
        return None

    def _match_children(self, weights: Mapping[str, Any], to_beat: int) -> dict[str, dict[str, str]]:
        """Match a backbone that the file and the model hold under different names.

        It has to make up most of the file, an EMA copy aside. So a head that was renamed stays new.
        """
        pairs = [(unwrapped(key), key) for key in weights if not AVERAGED.search(key.partition(".")[0])]
        votes: Counter[tuple[str, str]] = Counter()
        for name, key in pairs:
            for removed in _prefixes(name)[: _MAX_HOLDERS + 1]:
                for added in self._holders.get(rest := name.removeprefix(removed), ()):
                    votes[removed, added] += same_shape(self.state[self._loose[added + rest]], weights[key])
        most = max(votes.values(), default=0)
        if most <= to_beat or 2 * most <= len(pairs):
            return {}
        found: dict[object, tuple[str, dict[str, str]]] = {}
        for removed, added in (change for change, count in votes.items() if count == most):
            matched = _matched(pairs, self._loose, removed, added)
            # One module under two names is one candidate.
            tensors = frozenset((id(self.state[key]), name) for key, name in matched.items())
            found.setdefault(tensors, (added.removesuffix("."), matched))
        return dict(found.values())

    @cached_property
    def _holders(self) -> dict[str, list[str]]:
        """For each end of a key, the prefixes under which the model has it."""
        holders: dict[str, list[str]] = {}
        for name in self._loose:
            for prefix in _prefixes(name)[: _MAX_HOLDERS + 1]:
                holders.setdefault(name.removeprefix(prefix), []).append(prefix)
        return holders

    def _match_by_name(self, saved_keys: Iterable[str]) -> dict[str, str]:
        """The file's key for each of the model's, by the one usual renaming that fills the most."""
        # If two saved keys map to the same key of the model, the one that needs less renaming wins.
        keys = sorted(saved_keys, key=lambda key: (key not in self.state, key.count(".")))
        best: dict[str, str] = {}
        for unwrap, names in self._unwrappings(keys):
            pairs = [(unwrap(key), key) for key in keys]
            for removed, added in self._prefix_changes():
                matched = _matched(pairs, names, removed, added)
                if len(matched) > len(best):
                    best = matched
                if len(best) == min(len(keys), len(self.state)):
                    return best
        return best

    def _unwrappings(self, keys: list[str]) -> Iterator[tuple[Callable[[str], str], dict[str, str]]]:
        """The ways to strip wrappers from a saved key, mildest first, each with the names to look in."""
        for count in range(1 + max(map(_wrapper_depth, keys), default=0)):
            yield partial(_without_leading_wrappers, count=count), self._exact
        yield unwrapped, self._loose

    def _prefix_changes(self) -> Iterator[tuple[str, str]]:
        """Pairs of a prefix to remove from the saved keys and one to add, starting with no change."""
        bases = ["", *(f"{name}." for name in self.base_names)]
        # A LightningModule usually keeps the network in `self.model`.
        for holder, removed, added in product(("", "model."), bases, bases):
            if not (removed and added):
                yield holder + removed, added


def same_shape(entry: Any, value: Any) -> bool:
    if not isinstance(entry, torch.Tensor):
        return True  # a module's extra state
    if not isinstance(value, torch.Tensor):
        return False
    # Before torch 0.4 a scalar had one dimension.
    return nn.parameter.is_lazy(entry) or entry.shape == value.shape or (entry.ndim, value.shape) == (0, (1,))


def _matched(keys: list[tuple[str, str]], names: dict[str, str], removed: str, added: str) -> dict[str, str]:
    matched: dict[str, str] = {}
    left_over = []
    for name, key in keys:
        entry = names.get(added + name.removeprefix(removed)) if name.startswith(removed) else None
        if entry is None:
            left_over.append((name, key))
        else:
            matched.setdefault(entry, key)
    for name, key in left_over:  # a head sits beside the base model, so it keeps its name
        if name in names:
            matched.setdefault(names[name], key)
    return matched


def _is_layer_norm(module: nn.Module | None) -> bool:
    # By name: pytorch-pretrained-bert, apex and T5 each have their own class.
    return any("layernorm" in kind.__name__.lower() for kind in type(module).__mro__)


def _as_old_weight_norm(parametrized: re.Match[str]) -> str:
    return f"{parametrized[1]}_{'gv'[int(parametrized[2])]}"


def _prefixes(key: str) -> list[str]:
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]


def _wrapper_depth(key: str) -> int:
    return len([*takewhile(_WRAPPERS.__contains__, key.split(".")[:-1])])


def _without_leading_wrappers(key: str, count: int) -> str:
    return key.split(".", min(count, _wrapper_depth(key)))[-1]


def unwrapped(key: str) -> str:
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])
