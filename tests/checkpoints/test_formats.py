"""Files, folders and archives, whole and broken."""

import argparse
import collections
import dataclasses
import enum
import functools
import gzip
import io
import json
import os
import pathlib
import sys
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
import torch

import ddpfix

from .helpers import (
    Net,
    assert_holds,
    assert_refused,
    needs_safe_pickles,
    save_archive,
    save_pre_zip,
    save_safetensors,
)


def save_gzipped(content, path):
    torch.save(content, path)
    path.write_bytes(gzip.compress(path.read_bytes()))


def save_deflated(content, path):
    plain = io.BytesIO()
    torch.save(content, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


PICKLERS = [pytest.param(save, marks=needs_safe_pickles) for save in (torch.save, save_pre_zip)]
SAVERS = [
    *PICKLERS,
    *(pytest.param(save, marks=needs_safe_pickles) for save in (save_archive, save_gzipped, save_deflated)),
    save_safetensors,
]


@pytest.mark.parametrize("name", ["weights", "model.safetensors", "best.pth.tar", "pytorch_model.bin"])
@pytest.mark.parametrize("save", SAVERS)
def test_format_is_told_from_the_content(save, name, tmp_path):
    weights, model = Net().state_dict(), Net()
    save(weights, tmp_path / "saved")
    loaded = ddpfix.load_checkpoint(model, (tmp_path / "saved").rename(tmp_path / name))
    assert_holds(model, weights)
    assert (loaded.renamed, loaded.extra, loaded.missing) == ({}, (), ())


@pytest.mark.parametrize("save", SAVERS)
def test_file_cut_off_anywhere(save, tmp_path):
    path = tmp_path / "weights"
    save(Net().state_dict(), path)
    whole = path.read_bytes()
    for length in [*range(1, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert_refused(Net(), path, "cut off", strict=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 440473133\n", "Git LFS"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (b'{"hidden_size": 768}', "not a shard index"),
        (b"some notes on this training run", "not a torch or safetensors file"),
    ],
)
def test_file_that_is_not_weights(content, cause, tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(content)
    assert_refused(Net(), tmp_path / "pytorch_model.bin", cause)
    assert_refused(Net(), tmp_path, cause)


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.bin"):
        ddpfix.load_checkpoint(Net(), tmp_path / "absent.bin")
    with pytest.raises(TypeError, match="model must be"):
        ddpfix.load_checkpoint(tmp_path, Net())
    with pytest.raises(TypeError, match="path must"):
        ddpfix.load_checkpoint(Net(), Net().state_dict())
    assert_refused(Net(), tmp_path, "no weights")


@pytest.mark.parametrize("save", PICKLERS)
def test_tensors_saved_on_an_absent_gpu(save, tmp_path, monkeypatch):
    weights, model = Net().state_dict(), Net()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:63")
        save(weights, tmp_path / "weights")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "weights")
    ddpfix.load_checkpoint(model, tmp_path / "weights")
    assert_holds(model, weights)


@dataclasses.dataclass(slots=True)
class Slotted:
    epoch: int


class Stage(enum.Enum):
    TRAIN = 1


class Settings(dict):
    built = 0

    def __init__(self, **values):
        super().__init__(values)
        Settings.built += 1

    def __setstate__(self, state):
        Settings.built += 1


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "generator"])
@pytest.mark.parametrize("save", PICKLERS)
def test_training_checkpoint(save, key, tmp_path):
    trained, model, settings = Net(), Net(), Settings(rate=0.1)
    settings.note = "state"
    optimizer = torch.optim.Adam(trained.parameters())
    sum(parameter.sum() for parameter in trained.parameters()).backward()
    optimizer.step()
    content = {
        "ema": Net().state_dict(),
        "optimizer": optimizer.state_dict(),
        key: trained.state_dict(),
        "loss": torch.tensor(0.5),
        "args": argparse.Namespace(output=pathlib.Path("runs"), device=torch.device("cuda")),
        "best": np.float64(0.9),
        "random": np.random.get_state(),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2]),
        "settings": settings,
        "slots": Slotted(1),
        "steps": {Stage.TRAIN: 3},
        "hyper_parameters": {
            "optimizer": functools.partial(torch.optim.Adam, lr=0.1),
            "nested": functools.partial(Settings, make=functools.partial(leave_marker, tmp_path / "marker")),
            "options": argparse.Namespace(items=3, values=4),
        },
    }
    save(content, tmp_path / "last.ckpt")
    built, allowed = Settings.built, torch.serialization.get_safe_globals()
    ddpfix.load_checkpoint(model, tmp_path / "last.ckpt")
    assert_holds(model, trained.state_dict())
    assert Settings.built == built and not (tmp_path / "marker").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@needs_safe_pickles
def test_two_models_that_both_fit(tmp_path):
    torch.save({"teacher": Net().state_dict(), "student": Net().state_dict()}, tmp_path / "both")
    assert_refused(Net(), tmp_path / "both", "teacher.*student")


@needs_safe_pickles
@pytest.mark.parametrize(
    "wrap", [lambda net: net, torch.nn.DataParallel, functools.partial(torch.compile, backend="eager")]
)
@pytest.mark.parametrize("name", ["ema", "modelEMA", "shadow", "averaged_state_dict"])
def test_average_is_not_loaded_in_place_of_a_pickled_model(name, wrap, tmp_path):
    trained, model, path = Net(), Net(), tmp_path / "last.pt"
    torch.save({"model": wrap(trained), name: Net().state_dict()}, path)
    assert_refused(model, path, f"'model'.* pickled model.*{name}", strict=False)
    torch.save(torch.load(path, weights_only=False)["model"].state_dict(), path)
    ddpfix.load_checkpoint(model, path)
    assert_holds(model, trained.state_dict())


@needs_safe_pickles
def test_average_is_not_loaded_in_place_of_a_model_inside_another_object(tmp_path):
    torch.save(
        {"run": argparse.Namespace(epoch=3, net=Net()), "ema": Net().state_dict()}, tmp_path / "last.pt"
    )
    assert_refused(Net(), tmp_path / "last.pt", "'run'.* pickled model.*ema")


@needs_safe_pickles
@pytest.mark.parametrize(
    ("name", "pickled"),
    [("state_dict", "model"), ("model_weights", "model"), ("generator", "ema"), ("ema", "criterion")],
)
def test_pickled_module_that_does_not_stand_in_the_way(name, pickled, tmp_path):
    weights, model = Net().state_dict(), Net()
    module = torch.nn.CrossEntropyLoss(torch.ones(3)) if pickled == "criterion" else Net()
    torch.save({pickled: module, name: weights}, tmp_path / "last.pt")
    ddpfix.load_checkpoint(model, tmp_path / "last.pt")
    assert_holds(model, weights)


def leave_marker(path):
    pathlib.Path(path).touch()


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("save", PICKLERS)
def test_no_code_from_the_file_runs(save, tmp_path):
    path, marker = tmp_path / "weights", tmp_path / "marker"
    for call in Calls(os.mkdir, str(marker)), Calls(exec, f"open({str(marker)!r}, 'w')"):
        save({"model": Net().state_dict(), "extra": call}, path)
        assert_refused(Net(), path, "runs no code")
    save({"model": Net().state_dict(), "extra": Calls(leave_marker, str(marker))}, path)
    ddpfix.load_checkpoint(Net(), path)
    assert not marker.exists()
    save(Net(), path)
    assert_refused(Net(), path, "weights_only=False")


def test_old_torch_refuses_pickles_only(tmp_path, monkeypatch):
    weights, model = Net().state_dict(), Net()
    torch.save(weights, tmp_path / "pickle")
    save_safetensors(weights, tmp_path / "safe")
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    assert_refused(model, tmp_path / "pickle", "CVE-2025-32434")
    ddpfix.load_checkpoint(model, tmp_path / "safe")
    assert_holds(model, weights)


@needs_safe_pickles
def test_without_safetensors(tmp_path, monkeypatch):
    weights, model = Net().state_dict(), Net()
    save_safetensors(weights, tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        ddpfix.load_checkpoint(model, tmp_path)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(model, weights)


@needs_safe_pickles
def test_archive_is_unpacked_in_a_temporary_folder_only(tmp_path, monkeypatch):
    scratch, outside = tmp_path / "scratch", tmp_path / "outside"
    scratch.mkdir()
    outside.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    path, weights, model = tmp_path / "bert.tar.gz", Net().state_dict(), Net()
    for member in "../../../outside/pytorch_model.bin", "a/../../../../outside/pytorch_model.bin":
        save_archive(weights, path, member)
        assert_refused(model, path, "outside the archive")

    torch.save(weights, tmp_path / "weights")
    with tarfile.open(path, "w:gz") as archive:
        link = tarfile.TarInfo("bert")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
        archive.add(tmp_path / "weights", "bert/pytorch_model.bin")
    ddpfix.load_checkpoint(model, path)
    assert_holds(model, weights)
    assert [*outside.iterdir(), *scratch.iterdir()] == []


def save_shards(weights, folder, save, encoding="utf-8"):
    names = {key: f"model-0000{1 + key.startswith('head')}-of-00002.bin" for key in weights}
    for name in set(names.values()):
        save({key: value for key, value in weights.items() if names[key] == name}, folder / name)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": names}, indent=2), encoding=encoding)
    return index


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("save", [*PICKLERS, save_safetensors])
def test_shards_by_folder_or_by_index(save, encoding, tmp_path):
    weights = Net().state_dict()
    for path in tmp_path, save_shards(weights, tmp_path, save, encoding):
        model = Net()
        ddpfix.load_checkpoint(model, path)
        assert_holds(model, weights)


def test_broken_shards(tmp_path):
    index = save_shards(Net().state_dict(), tmp_path, save_safetensors)
    last = tmp_path / "model-00002-of-00002.bin"
    last.write_bytes(last.read_bytes()[:-4])
    assert_refused(Net(), tmp_path, "00002-of-00002.bin: it is cut off", strict=False)
    save_safetensors({"head.bias": torch.zeros(3)}, last)
    assert_refused(Net(), tmp_path, "lacks head.weight", strict=False)
    last.unlink()
    assert_refused(Net(), tmp_path, "missing: .*00002-of-00002", strict=False)
    index.write_text(json.dumps({"weight_map": {"head.bias": "../elsewhere"}}))
    assert_refused(Net(), tmp_path, "not a file in its folder")
    index.write_text('{"weight_map": {')
    assert_refused(Net(), tmp_path, "not valid JSON")
    index.unlink()
    assert_refused(Net(), tmp_path, "index .* is missing", strict=False)


@needs_safe_pickles
def test_folder_with_names_of_its_own(tmp_path):
    weights, model = Net().state_dict(), Net()
    torch.save(weights, tmp_path / "epoch3")
    torch.save({}, tmp_path / "optimizer.pt")
    (tmp_path / "config.json").write_text("{}")
    ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(model, weights)
    torch.save(weights, tmp_path / "epoch4")
    assert_refused(Net(), tmp_path, "epoch3, epoch4")
