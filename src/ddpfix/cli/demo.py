"""`ddpfix demo`: one faulty model on one GPU, under stock torch on two, and under ddpfix on two."""

import contextlib
import linecache
import logging
import sys
from argparse import Namespace
from importlib import resources
from types import ModuleType

import torch
from torch import nn

import ddpfix

from .devices import GPUS, has_real_gpus, why_no_simulation
from .terminal import BOLD, GREEN, RED, CommandError, show, show_report, styled

_WORDS, _TAGS, _STEPS = 50, 5, 20
_TOLERANCE = 2e-5


def run(arguments: Namespace) -> int:
    is_real = has_real_gpus()
    if not is_real and (reason := why_no_simulation(arguments.words)):
        raise CommandError(f"the demo needs {GPUS} GPUs, and {reason}")
    logging.getLogger("ddpfix").setLevel(logging.ERROR)  # the whole report is shown instead
    with contextlib.nullcontext() if is_real else ddpfix.simulate(GPUS):
        kind = "real GPUs" if is_real else "simulated GPUs (CUDA's rules, computed on the CPU)"
        show(f"Running on {torch.cuda.device_count()} {kind}, with torch {torch.__version__}.")
        return _demonstrate(_model_class())


def _demonstrate(tagger: type[nn.Module]) -> int:
    def build() -> nn.Module:
        torch.manual_seed(0)
        return tagger(_WORDS, _TAGS).cuda()

    _heading("1. A small tagger, on one GPU")
    reference = build()
    show(_train(reference))

    _heading("2. Stock torch: model = nn.DataParallel(model)")
    try:
        show(_train(nn.DataParallel(build())))
    except (StopIteration, RuntimeError) as error:
        show(f"{styled(type(error).__name__, RED)}: {str(error).splitlines()[0]}")

    _heading("3. With ddpfix: model = ddpfix.prepare(model)")
    model = ddpfix.prepare(build())
    show(_train(model) + "\n")
    show_report(ddpfix.report(model))

    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    difference = torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()
    is_right = difference <= _TOLERANCE
    _heading("4. The result")
    figure = styled(f"{difference:.1e}", GREEN if is_right else RED)
    show(f"Largest difference from the one-device weights: {figure}")
    return 0 if is_right else 1


def _heading(text: str) -> None:
    show("\n" + styled(text, BOLD))


def _train(model: nn.Module) -> str:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.01)
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(_STEPS):
        ids = torch.randint(_WORDS, (16, 12), generator=generator).cuda()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % _TAGS)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return f"In {_STEPS} steps the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}."


def _model_class() -> type[nn.Module]:
    """Run as a user's file, since ddpfix does not look for faults in its own."""
    file = "demo_model.py"
    source = (resources.files("ddpfix.cli") / file).read_text(encoding="utf-8")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = sys.modules["demo_model"] = ModuleType("demo_model")
    exec(compile(source, file, "exec"), vars(module))
    return module.Tagger
