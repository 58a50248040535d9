"""The examples from a shell."""

import re

import pytest
import torch

from ddpfix.simulator import OLDEST_TORCH

from ..conftest import gpus, has_real_gpus
from ..integrations.processes import python
from .scripts import NEEDS, path_of

long = pytest.mark.long
ONLINE = {"HF_HUB_OFFLINE": "0"}


def output_of(name, *arguments, env=None):
    count = 4 if name == "punctuation_tagger" else 2
    with gpus(count):  # skips where there are none
        path = path_of(name)
    status, output = python(path, *arguments, env=env, limit=850)
    assert status == 0, output
    assert re.search(f"Running on [0-9]+ {'real' if has_real_gpus(count) else 'SIMULATED'} GPUs", output)
    return output


def difference(output, what):
    return float(re.search(f"Largest difference in the {what}: (\\S+)", output)[1])


def test_the_demo_shows_the_error_the_report_and_the_difference():
    output = output_of("legacy_bert")
    assert output.index("StopIteration in replica") < output.index("To fix it for good")
    assert difference(output, "trained weights") < 1e-6
    assert float(re.search(r"moved them by up to (\S+)\)", output)[1]) > 1e-3


@long
@pytest.mark.parametrize("name", [name for name in NEEDS if name != "trainer_classifier"])
def test_runs_with_plain_python(name):
    assert "To fix it for good" in output_of(name)


@long
@pytest.mark.timeout(900)
def test_the_published_bert_says_paris():
    pytest.importorskip("huggingface_hub")
    output = output_of("legacy_bert", "--pretrained", "google-bert/bert-base-uncased", env=ONLINE)
    assert '"paris", with probability 0.417' in output
    assert difference(output, "logits") < 1e-3
    assert difference(output, "trained weights") < 1e-5


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["accelerate_classifier", "punctuation_tagger", "trainer_masked_lm"])
def test_runs_with_the_published_bert(name):
    pytest.importorskip("huggingface_hub")
    assert "To fix it for good" in output_of(
        name, "--pretrained", "google-bert/bert-base-uncased", env=ONLINE
    )


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("options", [[], ["--pretrained", "distilbert/distilbert-base-uncased"]])
def test_trainer_ends_at_the_one_gpu_weights(options):
    output = output_of("trainer_classifier", *options, env=ONLINE if options else None)
    assert "on 2 GPUs (DataParallel)" in output
    assert difference(output, "trained weights") < 1e-6
    assert float(re.search(r"moved them by up to (\S+)\)", output)[1]) > 1e-4


@long
def test_stock_trainer_ends_at_other_weights():
    assert difference(output_of("trainer_classifier", "--stock"), "trained weights") > 1e-5


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("legacy_bert", [], "StopIteration in replica 0 on device 0"),
        ("parameter_outside_forward", ["--ddp"], "Expected to mark a variable ready only once"),
        pytest.param("everything_on_gpu_0", ["--ddp"], "Expected all tensors to be on the same", marks=long),
        pytest.param("accelerate_classifier", ["--ddp"], "Expected to have finished reduction", marks=long),
        pytest.param("trainer_masked_lm", [], "Expected all tensors to be on the same device", marks=long),
        pytest.param("punctuation_tagger", ["--gpus=4"], "StopIteration in replica 0", marks=long),
    ],
)
def test_simulate_reproduces_the_original_error(name, options, error):
    if torch.__version__ < OLDEST_TORCH:
        pytest.skip(f"the simulator needs torch {OLDEST_TORCH}")
    status, output = python("-m", "ddpfix", "simulate", *options, path_of(name), "--stock")
    assert status == 1, output
    assert "SIMULATED GPUs" in output
    assert error in output
