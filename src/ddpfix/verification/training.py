"""One process of one run. It is thrown away afterwards, so nothing here is undone."""

import contextlib
import math
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..api import prepare, report, restore
from ..reporting.locations import is_installed, is_torch_or_stdlib
from ..simulator import simulate
from .cpu_batches import CpuBatches
from .fingerprints import fingerprint, norm
from .job import STEPS, Record, Task, VerifyJob
from .reference import ReferenceObserver, average_over_ranks, perturb, resync
from .repeatable import Repeatable, seed_everything

_RATE = 0.02
_DECAY = 0.1
# Kept until the process is killed: leaving the simulation with collectives in flight could block.
_until_exit = contextlib.ExitStack()


class Unsuitable(Exception):
    """`build` or `step` does not do what `verify` needs. The message is shown without a traceback."""


def train(job: VerifyJob, task: Task, rank: int, init_method: str, begin: Callable[[int], None]) -> Record:
    _set_up(job, task, rank, init_method)
    record = Record()
    repeatable = Repeatable(record.turned_off, fixes_noise=not task.is_distributed or task.home == "cpu")
    build, step = pickle.loads(job.functions)
    seed_everything(0)
    model = _built(build, task)
    repeatable.adjust(model)
    if task.library == "reference":
        ReferenceObserver(model, record)
    if task.perturbed:
        perturb(model.parameters())
    wrapped = _wrapped(model, task, rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE, weight_decay=_DECAY)

    def run_step(index: int, rank: int) -> None:
        seed_everything(1 + index * job.gpus + rank)
        repeatable.begin(index, rank)
        step(wrapped, index, rank)

    for index in range(STEPS):
        begin(index)
        model.zero_grad()
        if task.library == "reference" and task.is_distributed:
            average_over_ranks(model, run_step, index, job.gpus)
        else:
            run_step(index, rank)
        _update(model, optimizer, record, is_reference=task.library == "reference")
        if task.resync_folder is not None:
            resync(
                dict(model.named_parameters()),
                task.resync_folder / str(index),
                is_reference=task.library == "reference",
            )
    return _completed(record, model, task)


def _set_up(job: VerifyJob, task: Task, rank: int, init_method: str) -> None:
    # Processes run side by side, and one that was forked cannot use its parent's OpenMP threads.
    torch.set_num_threads(1)
    torch.set_default_dtype(getattr(torch, job.default_dtype))
    if task.library == "reference" and task.home == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif job.simulated:
        _until_exit.enter_context(simulate(gpus=job.gpus))
    if task.is_distributed and task.library != "reference":
        size = str(job.gpus)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        if task.library == "stock":  # a script for DDP does this, and `prepare` does it for the others
            torch.cuda.set_device(rank)
        backend = "nccl" if job.simulated or dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, init_method, rank=rank, world_size=job.gpus)


def _built(build: Callable[[], Any], task: Task) -> nn.Module:
    model = build()
    if not isinstance(model, nn.Module):
        raise Unsuitable(f"build() must return a torch.nn.Module, but it returned a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel):
        model = model.module
    if not any(True for _ in model.parameters()):
        raise Unsuitable("The model has no parameters, so there is nothing to compare.")
    # A build that calls `prepare` itself is how the user's own options get verified.
    return model if task.library == "ddpfix" else restore(model)


def _wrapped(model: nn.Module, task: Task, rank: int) -> Any:
    if task.library == "reference":
        return model.to(task.home)
    model.cuda()
    if task.library == "ddpfix":
        wrapped = prepare(model)
    elif task.is_distributed:
        wrapped = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    else:
        wrapped = nn.DataParallel(model)
    return CpuBatches(wrapped) if task.home == "cpu" else wrapped


def _update(
    model: nn.Module, optimizer: torch.optim.Optimizer, record: Record, *, is_reference: bool
) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None and parameter.grad.is_sparse:  # weight decay needs a dense one
            parameter.grad = parameter.grad.to_dense()
    record.gradients.append({name: fingerprint(value.grad) for name, value in model.named_parameters()})
    size = norm(record.gradients[-1])
    if is_reference and not math.isfinite(size):
        raise Unsuitable("The gradients are not finite, so there is nothing to compare.")
    # Short steps, whatever the scale of the loss: a run that diverges would magnify rounding.
    optimizer.param_groups[0]["lr"] = _RATE / max(1.0, size)
    optimizer.step()
    record.weights.append({name: fingerprint(value) for name, value in model.named_parameters()})


def _completed(record: Record, model: nn.Module, task: Task) -> Record:
    if task.library == "reference" and not any(map(norm, record.gradients)):
        raise Unsuitable(
            "No parameter got a gradient. step(model, index, rank) has to call the model that it is "
            "given, and then backward()."
        )
    record.model = type(model).__name__
    homes = {sys.modules.get(kind.__module__) for module in model.modules() for kind in type(module).__mro__}
    files = {home.__name__: getattr(home, "__file__", None) or "" for home in homes if home}
    record.libraries = sorted(
        name for name, file in files.items() if is_installed(file) and not is_torch_or_stdlib(file)
    )
    if task.library == "ddpfix":
        warned = (finding for finding in report(model).findings if not finding.patched)
        record.warnings = [f"ddpfix warned, {finding.name}: {finding.problem}" for finding in warned]
    return record
