"""Models that cannot be patched or replicated, and that therefore run as they are."""

import sys
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from .reporting import Finding, Rule
from .reporting.locations import stack

LEFT_AS_IT_IS = Rule(
    name="left-as-it-is",
    what="The model cannot be patched or replicated.",
    why="TorchScript hides the code, weights on `meta` hold no values, quantized weights cannot be "
    "copied between GPUs, and a model that is spread or sharded already has an owner.",
    example='model = AutoModel.from_pretrained(name, device_map="auto")',
    remedy="Call prepare on the plain model, whole on one device, or leave the call out.",
    patched=False,
)

_PLAIN_TENSORS = (torch.Tensor, nn.Parameter, nn.UninitializedParameter, nn.UninitializedBuffer)
_QUANTIZED_PACKAGES = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized", "bitsandbytes", "torchao")


@dataclass(frozen=True)
class Unsupported:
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


def find_unsupported(model: nn.Module) -> Unsupported | None:
    """The gravest obstacle. Frameworks shard after `prepare`, so engines ask again when they start."""
    if _is_run_by_deepspeed(model):
        return Unsupported("", "is run by DeepSpeed, which exchanges its gradients", is_whole=False)
    mild = None
    devices = set()
    for path, module in model.named_modules():
        if _is_sharded(module):
            return Unsupported(path, "is sharded by FSDP", is_whole=False)
        if isinstance(module, torch.jit.ScriptModule) and module is model:
            mild = mild or Unsupported(path, "is compiled by TorchScript", is_whole=True)
        if type(module).__module__.startswith(_QUANTIZED_PACKAGES) or "hf_quantizer" in vars(module):
            mild = mild or Unsupported(path, "is quantized", is_whole=True)
        for tensor in chain(module._parameters.values(), module._buffers.values()):
            if tensor is None:
                continue
            if hasattr(tensor, "ds_id"):
                return Unsupported(path, "is sharded by DeepSpeed", is_whole=False)
            if type(tensor) not in _PLAIN_TENSORS:
                if hasattr(tensor, "device_mesh"):
                    return Unsupported(path, "is sharded (its weights are DTensors)", is_whole=False)
                if type(tensor).__module__.startswith(_QUANTIZED_PACKAGES):
                    mild = mild or Unsupported(path, "is quantized", is_whole=True)
            if isinstance(tensor, nn.Parameter):
                devices.add(tensor.device)
    if torch.device("meta") in devices:
        return Unsupported("", "has weights on the meta device", is_whole=False)
    if len(devices) > 1:
        return Unsupported("", f"is spread over {', '.join(sorted(map(str, devices)))}", is_whole=False)
    return mild


def _is_run_by_deepspeed(model: nn.Module) -> bool:
    """Below stage 3 it leaves no mark on the model, so look for its engine among the callers."""
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if engine is None:
        return False
    frames = (frame for frame in stack() if str(frame.f_globals.get("__name__")).startswith("deepspeed."))
    return any(
        isinstance(each, engine) and any(vars(module) is vars(model) for module in each.modules())
        for each in (model, *(frame.f_locals.get("self") for frame in frames))
    )


def _is_sharded(module: nn.Module) -> bool:
    # By package name, since importing FSDP is slow and not every build has it.
    packages = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    return type(module).__module__.startswith(packages) or "_is_fsdp_managed_module" in vars(module)
