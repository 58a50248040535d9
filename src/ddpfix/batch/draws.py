"""Gives the replicas of a call the random numbers that one device would have drawn.

A draw that does not depend on the batch, such as a coin for teacher forcing, has to be the same in every
replica. A draw for each sample has to differ. A trial tells them apart, line by line, by comparing the sizes
that the whole batch and its chunks draw.

Other threads may use the same generators, so none is ever rewound. Each replica draws from private copies,
and the real generators are advanced afterwards.
"""

import contextlib
import random
import sys
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..reporting import Location, calling_line
from ..stack import CallStack
from ..torch_private.frames import is_in_checkpoint
from ..torch_private.modules import DISTRIBUTION_SAMPLERS
from ..utils import random_state
from ..utils.interception import intercepting, original
from .errors import NotForReplicas

_TAKE_A_GENERATOR = frozenset(
    """
    bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal normal_
    poisson rand randint randn random_ randperm uniform_
    """.split()
).union(DISTRIBUTION_SAMPLERS)
# These take no generator in older torch. Each fills an empty tensor by the method named here.
_FILL_METHODS = {"rand_like": "uniform_", "randn_like": "normal_"}
DROPOUTS = frozenset(
    """
    alpha_dropout alpha_dropout_ dropout dropout1d dropout2d dropout3d dropout_ feature_alpha_dropout
    feature_dropout
    """.split()
)
_TAKE_NO_GENERATOR = DROPOUTS | {"gumbel_softmax", "randint_like"}
_HOST_MODULES = ("random", "numpy.random")
_SEEDING = [
    *((module, name) for module in (torch, torch.random) for name in ("manual_seed", "seed")),
    *((torch.cuda, name) for name in ("manual_seed", "manual_seed_all")),
]
_SAVING = [(module, "get_rng_state") for module in (torch, torch.random, torch.cuda)]


class Site(NamedTuple):
    """A line that draws from a global generator, or a generator that the model or an argument holds."""

    source: str  # "random", "numpy.random", "cpu", "cuda", or the path of a generator that is held
    line: Location | None = None
    function: str = ""


_IN_CHECKPOINT = Site("checkpoint")


@dataclass(frozen=True)
class DrawPlan:
    """What a trial saw. A line that it did not see counts as shared on the host, and per sample on a GPU."""

    shared: frozenset[Site] = frozenset()
    per_sample: frozenset[Site] = frozenset()

    @classmethod
    def of(cls, whole: "ReplicaDraws", chunks: Sequence["ReplicaDraws"]) -> "DrawPlan":
        sites = {site for run in (whole, *chunks) for site in run.sizes}
        shared = {
            site for site in sites if all(run.sizes.get(site) == whole.sizes.get(site) for run in chunks)
        }
        shared.discard(_IN_CHECKPOINT)
        return cls(frozenset(shared), frozenset(sites - shared))

    def with_host_generators(self) -> "DrawPlan":
        """For a call that may take a new branch, and draw there from a generator that no trial saw."""
        return DrawPlan(self.shared | set(map(Site, (*_HOST_MODULES, "cpu"))), self.per_sample)

    def sources(self) -> set[str]:
        """The generators that replicas need copies of. Each has a GPU generator of its own already."""
        on_host = {site.source for site in self.per_sample} - {"cuda", _IN_CHECKPOINT.source}
        return on_host | {site.source for site in self.shared}


def global_generators(device: torch.device) -> dict[str, Any]:
    found = {"random": original(random, "random").__self__, "cpu": torch.default_generator}
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy.random"] = original(numpy.random, "rand").__self__
    if device.type == "cuda":
        found["cuda"] = torch.cuda.default_generators[device.index]
    return found


def _host_functions(sources: Container[str]) -> list[tuple[ModuleType, str]]:
    """The functions of `random` and `numpy.random` that use their module's global generator."""
    generators = global_generators(torch.device("cpu"))
    modules = [sys.modules[name] for name in _HOST_MODULES if name in sources and name in generators]
    return [
        (each, name) for each in modules for name in each.__all__ if hasattr(generators[each.__name__], name)
    ]


@contextlib.contextmanager
def watching_host_draws() -> Iterator[set[Site]]:
    """For a call that runs whole: the same as `ReplicaDraws.host_sites`, with the real generators."""
    sites = set()

    def draw(module: ModuleType, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sites.add(Site(module.__name__, calling_line(), name))
        return original(module, name)(*args, **kwargs)

    with intercepting(_host_functions(_HOST_MODULES), draw):
        yield sites


class CallDraws:
    """The generators of one call, as they were when it began."""

    def __init__(self, device: torch.device, held: Mapping[str, Any], plan: DrawPlan | None = None) -> None:
        """With no `plan` this is a trial, which copies every generator and logs the draws."""
        self.plan, self.held = plan, held
        sources = None if plan is None else plan.sources()
        found = {**global_generators(device), **held}
        self.generators = {name: each for name, each in found.items() if sources is None or name in sources}
        self.starts = {id(each): random_state.copy_of(each) for each in self.generators.values()}

    def advance(self, replicas: Sequence["ReplicaDraws"]) -> None:
        """Move each real generator to where one device would have left it."""
        for key, generator in {id(each): each for each in self.generators.values()}.items():
            # If another thread drew meanwhile, the generator has moved on, and must not be set back.
            if random_state.digest(generator) == random_state.digest(self.starts[key]):
                if key in replicas[0].shared_copies:
                    random_state.copy_state(replicas[0].shared_copies[key], generator)
                if any(key in replica.own_copies for replica in replicas):
                    random_state.advance(generator)


class ReplicaDraws(TorchFunctionMode):
    """One replica's private generators. Use it through `active`, in the replica's thread."""

    def __init__(
        self, call: CallDraws, index: int, device: torch.device, *, is_reseeded: bool = False
    ) -> None:
        super().__init__()
        self._call, self._index, self._device, self._is_reseeded = call, index, device, is_reseeded
        # By the id of the real generator: copies that begin at its state, and copies with another seed.
        self.shared_copies: dict[int, Any] = {}
        self.own_copies: dict[int, Any] = {}
        self.sizes: dict[Site, list[Hashable]] = defaultdict(list)  # of each draw
        self.real_draws: list[Site] = []  # those that were not replaced by fixed values, in order
        self.saved_states: list[torch.Tensor] = []  # in a trial: the generator states that forward asked for
        self._held = {path: self._copy_for(Site(path)) for path in call.held if path in call.generators}
        self.substitutes = {id(call.held[path]): copy for path, copy in self._held.items()}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        sources, is_trial = self._call.generators, self._call.plan is None
        functions = _host_functions(sources)
        uses_torch = "cpu" in sources or "cuda" in sources
        before = {path: random_state.digest(copy) for path, copy in self._held.items() if is_trial}
        try:
            with (
                intercepting(functions + (_SEEDING + _SAVING) * is_trial, self._draw_on_host),
                self if uses_torch else contextlib.nullcontext(),
            ):
                yield
        finally:
            # The draws of a held generator are not seen one by one, so its state stands for their sizes.
            for path, digest in before.items():
                if (after := random_state.digest(self._held[path])) != digest:
                    self.sizes[Site(path)].append(after)
                    self.real_draws.insert(0, Site(path))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_draw = name in _TAKE_A_GENERATOR or name in _FILL_METHODS or name in _TAKE_NO_GENERATOR
        if not is_draw or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        device = _device_of_draw(args, kwargs)
        site = self._site(device, name)
        generator = self._copy_for(site)
        if generator is None or (name in _TAKE_NO_GENERATOR and device.type != "cuda"):
            result = func(*args, **kwargs)
        elif name in _TAKE_NO_GENERATOR:
            with _in_place_of(torch.cuda.default_generators[self._device.index], generator):
                result = func(*args, **kwargs)
        elif name in _FILL_METHODS:
            result = torch.empty_like(*args, **kwargs)
            getattr(result.detach(), _FILL_METHODS[name])(generator=generator)
        else:
            result = func(*args, **{**kwargs, "generator": generator})
        self._log(site, _size_of(result), is_real=True)
        return result

    def host_sites(self) -> set[Site]:
        """The lines that drew from `random` or NumPy. No torch mode sees those."""
        return {site for site in self.sizes if site.source in _HOST_MODULES}

    def can_replace(self, generator: object) -> bool:
        """Not a draw from a generator that forward made itself: its numbers may be the same on purpose."""
        return generator is None or any(generator is copy for copy in self._held.values())

    def log_replaced(self, name: str, result: torch.Tensor, generator: object) -> None:
        paths = [path for path, copy in self._held.items() if copy is generator]
        self._log(
            Site(paths[0]) if paths else self._site(result.device, name), _size_of(result), is_real=False
        )

    def _draw_on_host(
        self, module: ModuleType, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (module, name) in _SEEDING:
            raise NotForReplicas("forward seeds torch's generators, so the replicas would race")
        if (module, name) in _SAVING:
            state = original(module, name)(*args, **kwargs)
            self.saved_states += [] if is_in_checkpoint(CallStack()) else [state]
            return state
        site = Site(module.__name__, calling_line(), name)
        result = getattr(self._copy_for(site), name)(*args, **kwargs)
        sizes = [each if type(each) is int else _size_of(each) for each in (*args, *kwargs.values())]
        self._log(site, (*sizes, _size_of(result)), is_real=True)
        return result

    def _site(self, device: torch.device, name: str) -> Site:
        # A checkpoint draws again in backward, from the device's own generator and not from our copy.
        # So does a reversible layer, which saves the generator's state and then runs without a graph.
        may_draw_again = bool(self.saved_states) and not torch.is_grad_enabled()
        if self._call.plan is None and (may_draw_again or is_in_checkpoint(CallStack())):
            if device.type != self._device.type:
                raise NotForReplicas("forward draws on the CPU inside a checkpoint")
            return _IN_CHECKPOINT
        return Site(device.type, calling_line(), name)

    def _log(self, site: Site, size: Hashable, *, is_real: bool) -> None:
        self.sizes[site].append(size)
        self.real_draws += [site] * is_real

    def _copy_for(self, site: Site) -> Any:
        """None where the draw is left to the real generator."""
        plan, generator = self._call.plan, self._call.generators.get(site.source)
        if generator is None or (plan is not None and site.source == "cuda" and site not in plan.shared):
            return None
        is_own = self._is_reseeded or (plan is not None and site in plan.per_sample)
        copies, start = self.own_copies if is_own else self.shared_copies, self._call.starts[id(generator)]
        if id(generator) not in copies:
            copies[id(generator)] = random_state.copy_of(start, self._device)
            if is_own:
                random_state.reseed(copies[id(generator)], random_state.digest(start, self._index))
        return copies[id(generator)]


@contextlib.contextmanager
def distinct_gpu_noise(devices: Sequence[torch.device]) -> Iterator[None]:
    """`torch.manual_seed` gives every GPU one seed, so their chunks would all get the same noise.

    For this block, the other GPUs' generators are seeded from the first one's state.
    """
    first, *others = (torch.cuda.default_generators[device.index] for device in devices)
    start = random_state.digest(first)
    with contextlib.ExitStack() as undo:
        for index, generator in enumerate(others, 1):
            undo.callback(random_state.saved_state(generator))
            generator.manual_seed(start + (index << 32) + index)
        seeded = [generator.get_state() for generator in others]
        yield
        has_drawn = not all(
            torch.equal(each.get_state(), was) for each, was in zip(others, seeded, strict=True)
        )
        if has_drawn and random_state.digest(first) == start:  # or the next call would get the same seeds
            random_state.advance(first)


@contextlib.contextmanager
def _in_place_of(default: torch.Generator, copy: torch.Generator) -> Iterator[None]:
    """For an operation that takes no generator. Only this replica's thread uses its GPU's default one."""
    put_back = random_state.saved_state(default)
    random_state.copy_state(copy, default)
    try:
        yield
    finally:
        random_state.copy_state(default, copy)
        put_back()


def _device_of_draw(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    return next((each.device for each in tensors), None) or torch.get_default_device()


def _size_of(value: object) -> Hashable:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if type(value) is tuple and all(type(each) is int for each in value):
        return value
    return len(value) if isinstance(value, Sized) else None
