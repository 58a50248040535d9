"""Models that cannot be patched or replicated, and that therefore run as they are."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from .integrations import INTEGRATIONS
from .integrations.base import Limitation
from .reporting import Finding, Rule
from .stack import CallStack
from .torch_private.modules import buffers_of, parameters_of

LEFT_AS_IT_IS = Rule(
    name="left-as-it-is",
    what="The model cannot be patched or replicated.",
    why="TorchScript hides the code, weights on `meta` hold no values, quantized weights cannot be copied "
    "between GPUs, and a model that is spread over devices or sharded is already managed by another "
    "library.",
    example='model = AutoModel.from_pretrained(name, device_map="auto")',
    remedy="Call prepare on the plain model, whole on one device, or leave the call out.",
    patched=False,
)


@dataclass(frozen=True)
class Unsupported:
    """Why a model runs with no patches and no DataParallel, and the module that shows it."""

    module: str
    reason: str
    is_whole: bool  # each rank holds all of the model on one device, so DDP still applies

    def finding(self) -> Finding:
        engines = "DDP still exchanges its gradients." if self.is_whole else "ddpfix adds no engine."
        return LEFT_AS_IT_IS.finding(
            self.module,
            problem=f"The model {self.reason}.",
            action=f"it runs as it did, with no patches and no DataParallel. {engines}",
        )


def find_unsupported(model: nn.Module, caller: CallStack | None = None) -> Unsupported | None:
    """The reason that rules out most. Frameworks shard after `prepare`, so engines ask again later."""
    found = None
    for path, limitation in _limitations(model, caller or CallStack()):
        if limitation is not None:
            unsupported = Unsupported(path, limitation.reason, limitation.is_whole)
            if not limitation.is_whole:
                return unsupported
            found = found or unsupported
    return found


def _limitations(model: nn.Module, caller: CallStack) -> Iterator[tuple[str, Limitation | None]]:
    yield from (("", each.model_limitation(model, caller)) for each in INTEGRATIONS)
    if isinstance(model, torch.jit.ScriptModule):
        yield "", Limitation("is compiled by TorchScript", is_whole=True)
    devices = set()
    for path, module in model.named_modules():
        yield from ((path, found) for each in INTEGRATIONS if (found := each.module_limitation(module)))
        for tensor in chain(parameters_of(module).values(), buffers_of(module).values()):
            if tensor is not None:
                yield from (
                    (path, found) for each in INTEGRATIONS if (found := each.tensor_limitation(tensor))
                )
            if isinstance(tensor, nn.Parameter):
                devices.add(tensor.device)
    if torch.device("meta") in devices:
        yield "", Limitation("has weights on the meta device")
    if len(devices) > 1:
        yield "", Limitation(f"is spread over {', '.join(sorted(map(str, devices)))}")
