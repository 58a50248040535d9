"""`ddpfix check`."""

import contextlib
import json
import os
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace

import ddpfix

from ..reporting import Finding, Report
from ..reporting.findings import printable
from ..reporting.report import headline
from .annotations import annotation
from .terminal import BOLD, CommandError, output_to_stderr, progress, show, show_report, styled


def run(arguments: Namespace) -> int:
    folder = os.getcwd()  # the user's code may leave it
    ignored = _rule_names(arguments.ignore)
    is_hf = bool(arguments.hf)
    targets = arguments.hf or arguments.targets
    are_several = len(targets) > 1
    has_failed, unchecked = False, []
    for target in targets:
        report = _in_new_process(target, is_hf) if are_several else _here(target, is_hf, arguments.words)
        os.chdir(folder)
        if report is None:
            unchecked.append(target)
            continue
        report = replace(report, findings=tuple(each for each in report.findings if each.name not in ignored))
        failing = [each for each in report.findings if arguments.fail_on == "finding" or not each.patched]
        has_failed |= bool(failing)
        if arguments.format == "github":
            for finding in report.findings:
                show(annotation(finding, target, is_error=finding in failing))
            print(f"{headline(report)} in {printable(target)}", file=sys.stderr)
        elif arguments.format == "json":
            show(json.dumps({"target": target, **report.to_dict()}) if are_several else report.to_json())
        elif are_several:
            show(styled(f"==> {printable(target)}", BOLD))
            show_report(report)
            show()
        else:
            show_report(report)
    if unchecked:
        raise CommandError(f"could not check {len(unchecked)} of {len(targets)}: {', '.join(unchecked)}.")
    return int(has_failed)


def _rule_names(words: list[str]) -> set[str]:
    if not words:
        return set()
    from .rules import rule_named  # it imports torch

    return {rule_named(word).name for word in words}


def _in_new_process(target: str, is_hf: bool) -> Report | None:
    """None if it could not check, and has said why.

    Targets must not share a process: two scripts may each import a `model.py` of their own, or set
    torch's defaults.
    """
    words = ["check", "--format=json", *([f"--hf={target}"] if is_hf else ["--", target])]
    done = subprocess.run([sys.executable, "-m", "ddpfix", *words], stdout=subprocess.PIPE)
    try:
        # The user's code can still print after the report, from an exit handler.
        fields, _ = json.JSONDecoder().raw_decode(done.stdout.decode(errors="replace"))
    except ValueError:
        if done.returncode != 2:
            print(
                printable(f"ddpfix: checking {target} ended with status {done.returncode}."), file=sys.stderr
            )
        return None
    findings = (Finding(**each | {"parameters": tuple(each["parameters"])}) for each in fields["findings"])
    return Report(**fields | {"findings": tuple(findings), "notes": tuple(fields["notes"])})


def _here(target: str, is_hf: bool, words: list[str]) -> Report:
    with progress("importing torch"):
        from .devices import GPUS, has_real_gpus, why_no_simulation
    # The simulation covers building the model too, since builders call `.cuda()`.
    simulates = not has_real_gpus() and why_no_simulation(words) is None
    with output_to_stderr(), ddpfix.simulate(GPUS) if simulates else contextlib.nullcontext():
        return _report(target, is_hf)


def _report(name: str, is_hf: bool) -> Report:
    import torch

    from .huggingface import load_from_transformers
    from .targets import load_target, users_code

    torch.manual_seed(0)  # the same code gets the same report
    with progress(f"building {name}"):
        model, example = load_from_transformers(name) if is_hf else load_target(name)
    if example is None:
        doing = f"inspecting {name}"
    else:
        doing = f"running {name} on {'a made-up' if is_hf else 'its'} example"
    with progress(doing), users_code(doing):
        return ddpfix.diagnose(model, example)
