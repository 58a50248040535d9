"""Runs an example's source, as it is or with a few words changed."""

import argparse
import contextlib
import io
import sys
import types

import pytest

from ..integrations.processes import ROOT

EXAMPLES = ROOT / "examples"
NEEDS = {
    "accelerate_classifier": ["accelerate", "transformers"],
    "everything_on_gpu_0": [],
    "legacy_bert": ["pytorch_pretrained_bert"],
    "parameter_outside_forward": [],
    "punctuation_tagger": ["pytorch_pretrained_bert"],
    "trainer_classifier": ["accelerate", "transformers"],
    "trainer_masked_lm": ["accelerate", "transformers"],
}


def path_of(name):
    for package in NEEDS[name]:
        pytest.importorskip(package)
    return EXAMPLES / f"{name}.py"


def edited(source, edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def load(path, edits=()):
    """For a process of the test's own, since it changes `sys`."""
    sys.path.insert(0, str(EXAMPLES))
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(edited(path.read_text(), edits), path, "exec"), vars(module))
    return module


def run(path, edits=(), *, stock=False):
    """The model that the example trained."""
    with contextlib.redirect_stdout(io.StringIO()):
        return load(path, edits).main(argparse.Namespace(stock=stock, pretrained=None))
