"""Warns when a script trains a model that it has loaded whole, in place of the one that it prepared."""

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..reporting import Reporter, Rule, calling_line
from ..utils.instances import instances_of

UNPREPARED_MODEL = Rule(
    name="unprepared-model",
    what="An optimizer trains a plain model in place of the one that was prepared.",
    why="A saved file holds the plain model, so after torch.load nothing exchanges its gradients, and each "
    "rank trains alone.",
    example="model = torch.load(path, weights_only=False)",
    remedy="model = ddpfix.prepare(torch.load(path, weights_only=False))",
    patched=False,
)

_Shapes = tuple[tuple[int, ...], ...]


class ReplacedModels:
    """The prepared models that a loaded one may stand in for: saved whole, or freed before they trained.

    A file carries no mark of ddpfix's, so a loaded model is known by the shapes of its parameters.
    """

    def __init__(self) -> None:
        self._reporters: dict[_Shapes, Reporter] = {}
        self._checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return bool(self._reporters)

    def add(self, shapes: _Shapes, reporter: Reporter) -> None:
        if shapes:
            self._reporters[shapes] = reporter

    def discard(self, reporter: Reporter) -> None:
        self._reporters = {shapes: each for shapes, each in self._reporters.items() if each is not reporter}

    def check(self, optimizer: torch.optim.Optimizer, exchanged: Collection[int]) -> None:
        """After an optimizer's step. `exchanged` has the ids of the parameters of prepared models."""
        if optimizer in self._checked:
            return
        self._checked.add(optimizer)
        stepped = [each for group in optimizer.param_groups for each in group["params"]]
        shapes = shapes_of(each for each in stepped if id(each) not in exchanged)
        if shapes in self._reporters and not _is_wrapped(stepped[0]):
            reporter = self._reporters.pop(shapes)
            problem = f"This step trains a {reporter.model_name} that is not prepared. {UNPREPARED_MODEL.why}"
            action = "the ranks now train different models."
            reporter.advise(UNPREPARED_MODEL.finding("", calling_line(), problem=problem, action=action))


def _is_wrapped(parameter: torch.Tensor) -> bool:
    wrappers = (each for each in instances_of(DistributedDataParallel) if hasattr(each, "module"))
    return any(each is parameter for wrapper in wrappers for each in wrapper.parameters())


def shapes_of(parameters: Iterable[torch.Tensor]) -> _Shapes:
    trainable = (each for each in parameters if each.requires_grad and not nn.parameter.is_lazy(each))
    return tuple(sorted(tuple(each.shape) for each in trainable))
