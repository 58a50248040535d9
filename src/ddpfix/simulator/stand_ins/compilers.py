"""TorchScript, which no mode sees, and `torch.compile` and `torch.export`, which expect real GPUs."""

from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from ..machine import CPU, machine
from ..patching import MonkeyPatches, Original
from ..tags import first_gpu_and_others, tag, tensors_in


def _call_script(original: Original, script: Any, *args: Any, **kwargs: Any) -> Any:
    """What happens inside goes unchecked. The results are on the GPU of the arguments."""
    gpu, others = first_gpu_and_others(tensors_in(tree_leaves((args, kwargs))))
    result = original(script, *args, **kwargs)
    tag(tree_leaves(result), gpu, except_aliases_of=others)
    return result


def _new_fake(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Autograd aborts the process on a fake CUDA tensor with no driver. So it is a tagged one on the CPU."""
    gpu = machine.place_named(args[2]) if len(args) > 2 else None
    with DisableTorchFunction():  # it checks that the tensor underneath is on the meta device
        return tag(original(cls, *(args if gpu is None else (*args[:2], CPU, *args[3:])), **kwargs), gpu)


def _export(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Trace as on the CPU, and then put the inputs' GPU in the place of every device that the graph names."""
    gpu, _ = first_gpu_and_others(tensors_in(tree_leaves((args, kwargs))))
    if machine.gpus:  # strict tracing needs torch.compile's tracer, which cannot trace the stand-ins
        kwargs["strict"] = False
    with machine.suspended():
        program = original(*args, **kwargs)
    if gpu is None:
        return program

    def renamed(value: Any) -> Any:
        return gpu.device if isinstance(value, torch.device) and value.type != "meta" else value

    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), renamed)
        graph_module.recompile()
    return program


def install(patches: MonkeyPatches) -> None:
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.wrap(kind, "__call__", _call_script)
    patches.wrap(FakeTensor, "__new__", _new_fake)
    patches.wrap(torch.export, "export", _export)
    patches.enter_context(torch.compiler.set_stance("force_eager"))
