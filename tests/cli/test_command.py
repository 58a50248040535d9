"""Help, rules and the demo."""

import re
import subprocess
import sys

import pytest

import ddpfix
from ddpfix.cli.findings_page import error_table, page
from ddpfix.known_errors import KNOWN_ERRORS
from ddpfix.rules import RULES, explaining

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


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["StopIteration"], "dtype-probe (patched)"),
        (["Expected to have finished reduction"], "unused-parameter (patched)"),
        (["expected", "to", "have", "finished"], "unused-parameter (patched)"),
        (
            ["[rank1]: RuntimeError: Expected to mark a variable\n  ready only once. This"],
            "reentrant-backward",
        ),
        (["Input tensor at index 3 has invalid shape [2, 7], but expected [2, 9]"], "joined-result"),
        (["'DistributedDataParallel' object has no attribute 'generate'"], "There is no wrapper"),
    ],
)
def test_rules_finds_an_error_by_its_text(command, words, expected):
    status, out, _ = command("rules", *words)
    assert status == 0
    assert expected in out


@pytest.mark.parametrize("text", ["", "the", "CUDA out of memory", "Expected a 2D tensor", "(["])
def test_other_errors_are_not_explained(command, text):
    assert explaining(text) == []
    assert_one_message(*command("rules", text), "no known error")


def test_each_known_error_leads_to_its_own_rules():
    for error in KNOWN_ERRORS:
        assert re.search(error.pattern, error.message)
        assert tuple(rule.name for rule in explaining(error.message)) == error.rules


def test_readme_has_the_current_table_of_errors(pytestconfig):
    written = (pytestconfig.rootpath / "README.md").read_text(encoding="utf-8")
    assert f"\n{error_table()}\n" in written, "Paste: python -m ddpfix.cli.findings_page --errors"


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
