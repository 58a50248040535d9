"""Help, rules and the demo."""

import re
import subprocess
import sys

import pytest

import ddpfix
from ddpfix.cli.findings_page import page
from ddpfix.rules import RULES

from ..conftest import has_real_gpus
from .running import assert_one_message, ddpfix_command, needs_simulator


@pytest.mark.parametrize("words", [[], ["--help"], ["check", "--help"], ["simulate", "-h"], ["rules", "-h"]])
def test_help_has_examples_and_does_not_import_torch(words):
    done = ddpfix_command(*words, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "examples:" in done.stdout
    assert "argparse" in imported
    assert "torch" not in imported


def test_version(command):
    assert command("--version") == (0, f"ddpfix {ddpfix.__version__}\n", "")


def test_rules_are_listed_and_explained(command):
    listing = command("rules")[1]
    for rule in RULES:
        assert re.search(rf"^{rule.name} ", listing, re.MULTILINE)
        status, out, _ = command("rules", rule.name)
        assert status == 0
        for text in rule.what, rule.why, rule.example, rule.remedy:
            assert " ".join(text.split()) in " ".join(out.split())


def test_unknown_rule(command):
    assert_one_message(*command("rules", "dtype-prob"), "Did you mean dtype-probe?")


def test_findings_page_is_current(pytestconfig):
    written = (pytestconfig.rootpath / "docs/findings.md").read_text(encoding="utf-8")
    assert written == page(), "Run: python -m ddpfix.cli.findings_page > docs/findings.md"


@needs_simulator
def test_demo_needs_only_the_required_packages(tmp_path):
    without_extras = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'safetensors', 'transformers']));"
        "from ddpfix.cli import main; sys.exit(main(['demo']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", without_extras], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("real GPUs" if has_real_gpus(2) else "simulated GPUs") in done.stdout.splitlines()[0]
    assert re.search(r"StopIteration.*dtype-probe.*next\(self.parameters\(\)\)", done.stdout, re.DOTALL)
    assert float(re.search(r"one-device weights: (\S+)", done.stdout)[1]) < 2e-5
