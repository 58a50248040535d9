"""What one process can learn from an example, with no group: the same evidence as in training."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..reporting import Journal
from ..torch_private import reducer as private
from ..utils.trees import tensors_in
from .backward import Backward
from .evidence import Evidence
from .param_table import Inventory
from .ready_tracker import Arrivals
from .usage import Observer


def rehearse(model: nn.Module, run_example: Callable[[], Any], journal: Journal) -> None:
    """Run the example and its backward pass on `model`, a copy that is thrown away."""
    if missing := private.missing_names():
        journal.note(f"Gradients were not followed: this version of torch lacks {missing[0]}.")
        return
    with torch.enable_grad():
        if any(map(nn.parameter.is_lazy, model.parameters())):
            run_example()
        rehearsal = _Rehearsal(model)
        try:
            rehearsal.run(run_example)
            if rehearsal.saw_nested_pass:  # now that the layers are known, see which line runs them
                rehearsal.run(run_example)
        finally:
            rehearsal.close()
    if rehearsal.passes:
        rehearsal.evidence.publish(journal)
        journal.note("One example shows one path through the model: other ranks and steps may take others.")
    else:
        journal.note("The example gave no parameter a gradient, so it says nothing about ddp_kwargs.")


class _Rehearsal:
    def __init__(self, model: nn.Module) -> None:
        self.evidence = Evidence()
        self.passes = 0
        self.saw_nested_pass = False
        self._inventory = Inventory(model)
        self._observer = Observer(self._inventory)
        self._backward: Backward | None = None
        self._arrivals = Arrivals(self._gradient_came)
        self._arrivals.listen_to(self._inventory.parameters)
        self._hooks = [
            model.register_forward_pre_hook(self._call_began),
            model.register_forward_hook(self._call_ended),
        ]

    def run(self, run_example: Callable[[], Any]) -> None:
        passes = self.passes
        result = run_example()
        if self.passes == passes:
            if isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
                result = result["loss"]
            outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    def close(self) -> None:
        self._observer.stop_watching()
        self._arrivals.listen_to([])
        for hook in self._hooks:
            hook.remove()

    def _call_began(self, model: nn.Module, args: object) -> None:
        if torch.is_grad_enabled() and not private.is_in_backward():
            self._observer.call_began(model, is_forward=True, study=True)

    def _call_ended(self, model: nn.Module, args: object, result: object) -> None:
        if torch.is_grad_enabled() and not private.is_in_backward():
            self._observer.call_ended(result, study=True)
            for output in tensors_in(result):
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(self._output_reached)

    def _output_reached(self, gradients: object) -> None:
        self._observer.passed_through_output |= private.is_full_backward()

    def _gradient_came(self) -> None:
        if self._backward is None:
            self._observer.stop_watching()
            self._backward = Backward(self._backward_ended)

    def _backward_ended(self) -> None:
        usage = self._observer.usage(Counter(self._arrivals.log), self._arrivals.nested(), study=True)
        self.passes += 1
        self.saw_nested_pass |= bool(usage.nested)
        self.evidence.record(usage, self._inventory.names, (), self.passes)
        self._backward = None
        self._arrivals.clear()
        self._observer.end_pass()
