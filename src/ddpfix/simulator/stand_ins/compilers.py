"""TorchScript, which no mode sees, and `torch.compile`, which would build kernels for real GPUs."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..patching import MonkeyPatches, Original
from ..tags import first_gpu_and_others, tag, tensors_in


def _call_script(original: Original, script: Any, *args: Any, **kwargs: Any) -> Any:
    """What happens inside goes unchecked. The results are on the GPU of the arguments."""
    gpu, others = first_gpu_and_others(tensors_in(tree_leaves((args, kwargs))))
    result = original(script, *args, **kwargs)
    tag(tree_leaves(result), gpu, except_aliases_of=others)
    return result


def install(patches: MonkeyPatches) -> None:
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.wrap(kind, "__call__", _call_script)
    patches.enter_context(torch.compiler.set_stance("force_eager"))
