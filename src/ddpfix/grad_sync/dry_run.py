"""What one process can learn from an example, with no group: the same evidence as in training."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..reporting import Reporter
from ..torch_private import reducer as private
from ..utils.trees import tensors_in
from .backward import BackwardPass
from .evidence import Evidence
from .param_table import ParamTable
from .process_state import PROCESS
from .ready_tracker import ReadyTracker
from .usage import UsageTracker


def dry_run(model: nn.Module, run_example: Callable[[], Any], reporter: Reporter) -> None:
    """Run the example and its backward pass on `model`, a copy that is thrown away."""
    if missing := private.missing_names():
        reporter.note(f"Gradients were not followed: this version of torch lacks {missing[0]}.")
        return
    with torch.enable_grad():
        if any(map(nn.parameter.is_lazy, model.parameters())):
            run_example()
        run = _DryRun(model)
        try:
            run.run(run_example)
            if run.saw_nested_pass:  # now that the layers are known, see which line runs them
                run.run(run_example)
        finally:
            run.close()
    if run.passes:
        run.evidence.publish(reporter)
        reporter.note("One example shows one path through the model: other ranks and steps may take others.")
    else:
        reporter.note("The example gave no parameter a gradient, so it says nothing about ddp_kwargs.")


class _DryRun:
    """Follows an example's calls and gradients as `ModelState` does in training, and exchanges nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.evidence = Evidence()
        self.passes = 0
        self.saw_nested_pass = False
        self._params = ParamTable(model)
        self._usage = UsageTracker(self._params, PROCESS.watcher)
        self._backward: BackwardPass | None = None
        self._ready = ReadyTracker(self._on_gradient_ready)
        self._ready.track(self._params.parameters)
        self._hooks = [
            model.register_forward_pre_hook(self._pre_forward),
            model.register_forward_hook(self._post_forward),
        ]

    def run(self, run_example: Callable[[], Any]) -> None:
        """Unless the example runs backward itself, run it from the loss, or else from every output."""
        passes = self.passes
        result = run_example()
        if self.passes == passes:
            if isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
                result = result["loss"]
            outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    def close(self) -> None:
        self._usage.stop_watching()
        self._ready.track([])
        for hook in self._hooks:
            hook.remove()

    def _pre_forward(self, model: nn.Module, args: object) -> None:
        if torch.is_grad_enabled() and not private.is_in_backward():
            self._usage.pre_forward(model, is_forward=True, is_check_step=True)

    def _post_forward(self, model: nn.Module, args: object, result: object) -> None:
        if torch.is_grad_enabled() and not private.is_in_backward():
            self._usage.post_forward(result, is_check_step=True)
            for output in tensors_in(result):
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(self._on_output_gradient)

    def _on_output_gradient(self, gradients: object) -> None:
        if private.is_full_backward():
            self._usage.record_output_gradient()

    def _on_gradient_ready(self) -> None:
        if self._backward is None:
            self._usage.stop_watching()
            self._backward = BackwardPass(self._post_backward)

    def _post_backward(self) -> None:
        usage = self._usage.usage(self._ready, is_check_step=True)
        self.passes += 1
        self.saw_nested_pass |= bool(usage.nested)
        self.evidence.record(usage, self._params.names, (), self.passes)
        self._backward = None
        self._ready.clear()
        self._usage.reset()
