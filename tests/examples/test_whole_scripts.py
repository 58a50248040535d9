"""Each script of examples/whole_scripts gives, on 2 and 3 ranks, what it gives on one device."""

import contextlib
import io
import re
from typing import NamedTuple

import pytest
import torch

from ..integrations.processes import NO_LAUNCHER, python
from ..script.training import quietly
from .scripts import EXAMPLES, load

FOLDER = EXAMPLES / "whole_scripts"
EXACT = ("classifier", "contrastive", "masked_lm")
# The contrastive loss reads the model's `log_scale` after forward has returned.
PATCHED = {"contrastive": ["used-outside-forward"]}
TOLERANCE = {"rtol": 1e-3, "atol": 2e-4}


class Run(NamedTuple):
    weights: dict
    printed: str
    files: dict
    noise: list


def run_script(name, folder, *epochs_of_each_start):
    printed, noise, draw = io.StringIO(), [], torch.randn_like
    with contextlib.redirect_stdout(printed), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", lambda like: noise.append(draw(like)) or noise[-1])
        for epochs in epochs_of_each_start:
            load(FOLDER / f"{name}.py").main(folder, epochs)
        model = load(FOLDER / f"{name}.py").main(folder)
    files = {path.name: torch.load(path, "cpu", weights_only=True) for path in folder.iterdir()}
    return Run(model.state_dict(), printed.getvalue(), files, noise)


def run_all(folder, ranks, on_gpus=False):
    """By script, each rank's run. On ranks, the classifier is stopped after two epochs and resumes."""

    def run(rank):
        stops = {"classifier": [2] if ranks > 1 else []}
        return {name: run_script(name, folder / name, *stops.get(name, [])) for name in (*EXACT, "diffusion")}

    by_rank = quietly(run, ranks=ranks, on_gpus=on_gpus, env=NO_LAUNCHER if ranks == 1 else None, limit=200)
    return {name: [runs[name] for runs in by_rank] for name in by_rank[0]}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return {name: runs[0] for name, runs in run_all(tmp_path_factory.mktemp("alone"), 1).items()}


def numbers_in(text):
    return [float(number) for number in re.findall(r"\d[\d.]*", text)]


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, each in expected.items():
            assert_close(actual[key], each)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, **TOLERANCE)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("ranks", "on_gpus"), [(2, False), (3, False), pytest.param(2, True, marks=pytest.mark.long)]
)
def test_ranks_give_the_one_device_result(ranks, on_gpus, alone, tmp_path):
    runs = run_all(tmp_path, ranks, on_gpus)
    for name, (first, *others) in runs.items():
        for other in others:
            torch.testing.assert_close(other.weights, first.weights, rtol=0, atol=0)
            assert other.printed == ""
        assert first.files.keys() == alone[name].files.keys()
    for name in EXACT:
        first, expected = runs[name][0], alone[name]
        assert_close(first.weights, expected.weights)
        assert_close(first.files, expected.files)
        torch.testing.assert_close(numbers_in(first.printed), numbers_in(expected.printed), **TOLERANCE)

    first, *others = runs["diffusion"]
    for other in others:
        assert len(other.noise) > 10
        assert not any(
            torch.equal(ours[0], theirs[0]) for ours, theirs in zip(first.noise, other.noise, strict=True)
        )
    saved = first.files["denoiser.pt"]
    assert_close({f"{part}.{key}": saved[part][key] for part in saved for key in saved[part]}, first.weights)
    assert numbers_in(first.printed)[-1] == pytest.approx(numbers_in(alone["diffusion"].printed)[-1], rel=0.3)


def test_the_classifier_lowers_its_rate_and_stops_early(alone):
    lines = alone["classifier"].printed.splitlines()
    assert 4 < len(lines) < 20
    assert numbers_in(lines[-1])[-1] < numbers_in(lines[0])[-1]


@pytest.mark.long
@pytest.mark.parametrize("name", EXACT)
def test_under_torchrun(name, alone, tmp_path):
    launcher = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    status, output = python(
        *("-m", "torch.distributed.run", *launcher, "--rdzv-conf=is_host=1", FOLDER / f"{name}.py", tmp_path),
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert status == 0, output
    assert re.findall(r"ddpfix: (\S+)", output) == PATCHED.get(name, [])
    printed = "\n".join(re.findall(r"^(?:epoch|step) .*", output, re.MULTILINE))
    torch.testing.assert_close(numbers_in(printed), numbers_in(alone[name].printed), **TOLERANCE)
