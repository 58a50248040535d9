"""Warns of an evaluation over a sharded loader whose results stay on each rank.

A script may gather long after its loop, so the verdict waits until it can no longer be expected to: training
goes on, the group is destroyed, the model and the loader have both been freed, or the process ends. Any
collective in between, the script's own included, may have gathered the results, and so means silence.
"""

import weakref
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from ..comm import launcher
from ..reporting import Reporter, Rule, calling_line
from ..torch_private.modules import STATISTICS_LAYER
from ..torch_private.reducer import all_backends, collectives_so_far, on_destroy
from . import record

UNGATHERED_EVALUATION = Rule(
    name="ungathered-evaluation",
    what="A model was evaluated over a sharded loader, and the ranks never exchanged the results.",
    why="Each rank saw only its share, so a sum is too small, a mean differs between the ranks, and so may "
    "what the script decides from it.",
    example="for x, y in ddpfix.shard(loader):\n    hits += (model(x).argmax(1) == y).sum()",
    remedy="scores, y = ddpfix.gather((model(x), y))",
    patched=False,
)


class _Evaluation:
    """An epoch in which a model has been called and none has trained. At most one waits for its verdict."""

    def __init__(self, epoch: record.Epoch, model: nn.Module, reporter: Reporter) -> None:
        self.epoch, self._reporter, self._line = epoch, reporter, calling_line()
        self._collectives = {backend: collectives_so_far(backend) for backend in all_backends()}
        self._finalizers = [weakref.finalize(each, self._on_freed) for each in (model, epoch.loader())]

    def is_exchanged(self) -> bool:
        has_new_group = any(backend not in self._collectives for backend in all_backends())
        has_collective = any(collectives_so_far(each) != count for each, count in self._collectives.items())
        return self.epoch.was_asked or has_new_group or has_collective

    def close(self, *, may_warn: bool) -> None:
        WATCH.pending = None
        for finalizer in self._finalizers:
            finalizer.detach()
        is_at_fault = may_warn and not self.is_exchanged()
        self._collectives = {}
        if is_at_fault:
            WATCH.has_warned = True
            action = "the results were left as they are."
            self._reporter.advise(UNGATHERED_EVALUATION.finding("", self._line, action=action))

    def _on_freed(self) -> None:
        """Python also calls it at exit."""
        if not any(finalizer.alive for finalizer in self._finalizers):
            self.close(may_warn=True)


class EvaluationWatch:
    """Looks at the first call of a prepared model in each epoch, and at each call that trains."""

    def __init__(self) -> None:
        self.pending: _Evaluation | None = None
        self.has_warned = False
        self._seen: weakref.WeakSet[record.Epoch] = weakref.WeakSet()
        self._groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()

    def on_call(self, model: nn.Module, reporter: Reporter, skip: Collection[str]) -> None:
        trains = model.training and torch.is_grad_enabled()
        if trains and self.pending is not None:
            # In an epoch that goes on, the calls that did not train were a teacher's or the like.
            self.pending.close(may_warn=not self.pending.epoch.is_open)
        epoch = None if self.has_warned else record.newest_open_epoch()
        if epoch is None or epoch in self._seen:
            return
        self._seen.add(epoch)
        if trains or UNGATHERED_EVALUATION.name in skip or _updates_statistics(model):
            return
        if self.pending is not None and self.pending.is_exchanged():
            self.pending.close(may_warn=False)
        if self.pending is None and launcher.has_group() and epoch.loader() is not None:
            self.pending = _Evaluation(epoch, model, reporter)
            if (group := launcher.default_group(None)) not in self._groups:
                self._groups.add(group)
                on_destroy(group, self._on_destroy)

    def _on_destroy(self) -> None:
        if self.pending is not None:
            self.pending.close(may_warn=True)


def _updates_statistics(model: nn.Module) -> bool:
    """As the pass that follows weight averaging does, which computes no metric."""
    return any(isinstance(module, STATISTICS_LAYER) and module.training for module in model.modules())


WATCH = EvaluationWatch()
