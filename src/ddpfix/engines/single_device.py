"""The model itself, on one device, under the device guard where it is needed."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..device_guard.guard import DeviceGuard
from ..inspection.kinds import is_users
from ..utils.compiling import uncompiled
from ..utils.devices import device_of
from ..utils.trees import tensors_in
from ..wrapping import plain_class
from .base import Call, Engine, EngineContext


class SingleDeviceEngine(Engine):
    """The last engine in the list. The others use one too, to run a call whole or on a rank."""

    def __init__(self, context: EngineContext, *, is_rank: bool = False) -> None:
        self._context, self._is_rank = context, is_rank

    def accepts(self, call: Call) -> bool:
        # A library's method that takes no tensor, such as `save_pretrained`, needs nothing.
        is_needed = call.is_batched or is_users(inspect.unwrap(getattr(plain_class(call.model), call.method)))
        return is_needed and self._context.unsupported is None

    def covers_inner_calls(self, call: Call) -> bool:
        return call.is_batched

    def run(self, call: Call) -> Any:
        if call.outer is not None:  # the outer call's guard is still on
            return call.run_plain()
        if not self._is_rank:
            return self._run_guarded(call)
        context = self._context
        if context.batch_norm is not None:
            return context.batch_norm.run(functools.partial(self._run_observed, call))
        if (
            not call.is_compiled
            and context.small_batches.calls_left
            and call.model.training
            and torch.is_grad_enabled()
        ):
            with context.small_batches.watching(call.model):
                return self._run_observed(call)
        return self._run_observed(call)

    def _run_observed(self, call: Call) -> Any:
        if call.is_compiled:
            return self._run_guarded(call)
        with self._context.observing(call):
            return self._run_guarded(call)

    def _run_guarded(self, call: Call) -> Any:
        guard, unguarded = self._guard(call)
        return call.run_plain() if guard is None else guard.run(call.run_plain, unguarded)

    @uncompiled
    def _guard(self, call: Call) -> tuple[DeviceGuard | None, Sequence[nn.Module]]:
        """The call's guard, if it needs one, and the parts of the model that can run without it."""
        model, inputs, patcher = call.model, (call.args, call.kwargs), self._context.patcher
        device = device_of(model) or next((each.device for each in tensors_in(inputs) if each.is_cuda), None)
        if device is None or self._context.unsupported is not None:
            return None, ()
        if self._is_rank:
            patcher.on_rank(model, device)
        if device.type != "cuda" or call.is_compiled:
            return None, ()
        expects_mismatch = patcher.policy.expects_mismatch(model, call.method, is_replicated=False)
        is_first = patcher.policy.is_first_of_its_kind(model, call.method, inputs)
        if not (expects_mismatch or is_first):
            return None, ()
        guard = patcher.guard(model, device, {}, owns_one_gpu=self._is_rank)
        return guard, () if is_first else patcher.policy.unguarded_parts(model)
