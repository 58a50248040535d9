"""`ddpfix check`."""

import contextlib
from argparse import Namespace

import ddpfix

from ..reporting import Report
from .terminal import output_to_stderr, progress, show, show_report


def run(arguments: Namespace) -> int:
    with progress("importing torch"):
        from .devices import GPUS, has_real_gpus, why_no_simulation
    # The simulation covers building the model too, since builders call `.cuda()`.
    simulates = not has_real_gpus() and why_no_simulation(arguments.words) is None
    with output_to_stderr(), ddpfix.simulate(GPUS) if simulates else contextlib.nullcontext():
        report = _report(arguments)
    if arguments.format == "json":
        show(report.to_json())
    else:
        show_report(report)
    return 1 if report.findings else 0


def _report(arguments: Namespace) -> Report:
    import torch

    from .huggingface import load_from_transformers
    from .targets import load_target, users_code

    torch.manual_seed(0)  # the same code gets the same report
    is_hf = arguments.hf is not None
    name = arguments.hf if is_hf else arguments.target
    with progress(f"building {name}"):
        model, example = load_from_transformers(name) if is_hf else load_target(name)
    if example is None:
        doing = f"inspecting {name}"
    else:
        doing = f"running {name} on {'a made-up' if is_hf else 'its'} example"
    with progress(doing), users_code(doing):
        return ddpfix.diagnose(model, example)
