"""Archives that unpack to too much, and machines that have too little."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch
from torch import nn

import ddpfix
from ddpfix.checkpoints import archives

from .helpers import Net, assert_holds, assert_refused, needs_safe_pickles, save_archive, save_safetensors

LIMIT = 1_000_000
TOO_LARGE = "100 times its own size"


@pytest.fixture
def written(monkeypatch):
    """Lowers the limit to 1 MB. Holds the size of each file that was unpacked, even in part."""
    sizes, write = [], archives._write

    def measured(content, target):
        try:
            write(content, target)
        finally:
            sizes.append(target.stat().st_size)

    monkeypatch.setattr(archives, "MAX_BYTES", LIMIT)
    monkeypatch.setattr(archives, "_write", measured)
    return sizes


def tar_of(members, **options):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", **options) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


def sparse_tar(size):
    member = tarfile.TarInfo("pytorch_model.bin")
    member.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(size)}
    return member.tobuf(tarfile.PAX_FORMAT) + bytes(1024)


def deflated(weights, stated_size=None):
    plain, packed = io.BytesIO(), io.BytesIO()
    torch.save(weights, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
        if stated_size is not None:
            max(target.infolist(), key=lambda member: member.file_size).file_size = stated_size
    return packed.getvalue()


def zeros(size):
    return {"weight": torch.zeros(size // 4, 1)}


def model_for(weights):
    return nn.Linear(1, len(weights["weight"]), bias=False)


OVERSIZED = {
    "one member": lambda: gzip.compress(tar_of({"model.safetensors": bytes(2 * LIMIT)})),
    "many members": lambda: gzip.compress(tar_of({f"{n}.bin": bytes(LIMIT // 3) for n in range(9)})),
    "empty members": lambda: gzip.compress(tar_of({f"{n}": b"" for n in range(400)})),
    "a long header": lambda: gzip.compress(tar_of({"a": b""}, pax_headers={"comment": "x" * 2 * LIMIT})),
    "data after the end": lambda: gzip.compress(tar_of({"a": b""}) + bytes(2 * LIMIT)),
    "sparse": lambda: sparse_tar(2 * LIMIT),
    "sparse and compressed": lambda: gzip.compress(sparse_tar(2 * LIMIT)),
    "gzip": lambda: gzip.compress(bytes(2 * LIMIT)),
    "gzip with a false size": lambda: gzip.compress(bytes(2 * LIMIT))[:-4] + bytes(4),
    "gzip in gzip": lambda: gzip.compress(gzip.compress(bytes(2 * LIMIT))),
    "each level under the limit": lambda: gzip.compress(
        tar_of({"pytorch_model.bin": tar_of({"pytorch_model.bin": bytes(LIMIT * 2 // 3)})})
    ),
    "zip": lambda: deflated(zeros(2 * LIMIT)),
    "zip in tar": lambda: gzip.compress(tar_of({"pytorch_model.bin": deflated(zeros(2 * LIMIT))})),
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_archive_over_the_limit(kind, written, tmp_path):
    (tmp_path / "archive").write_bytes(OVERSIZED[kind]())
    assert_refused(Net(), tmp_path / "archive", TOO_LARGE)
    assert sum(written) <= LIMIT


def test_the_limit_is_one_gigabyte(tmp_path):
    """Headers state the sizes, so nothing is written."""
    for content in sparse_tar(10**9 + 1), deflated(zeros(400_000), stated_size=10**9 + 1):
        (tmp_path / "archive").write_bytes(content)
        assert_refused(Net(), tmp_path / "archive", f"more than 1 GB and more than {TOO_LARGE}")


@needs_safe_pickles
def test_zip_that_holds_more_than_it_states(written, tmp_path):
    weights = zeros(2 * LIMIT)
    (tmp_path / "archive").write_bytes(deflated(weights, stated_size=1000))
    assert_refused(model_for(weights), tmp_path / "archive", "damaged")


@needs_safe_pickles
@pytest.mark.parametrize("weights", [zeros(LIMIT * 9 // 10), {"weight": torch.randn(LIMIT // 2, 1)}])
def test_archive_that_is_only_large_or_only_well_compressed(weights, written, tmp_path):
    save_archive(weights, tmp_path / "tar")
    (tmp_path / "zip").write_bytes(deflated(weights))
    for name in "tar", "zip":
        model = model_for(weights)
        ddpfix.load_checkpoint(model, tmp_path / name)
        assert_holds(model, weights)


@needs_safe_pickles
def test_oversized_archive_loads_once_the_user_has_unpacked_it(written, tmp_path):
    weights = zeros(2 * LIMIT)
    save_archive(weights, tmp_path / "tar")
    (tmp_path / "zip").write_bytes(deflated(weights))
    assert_refused(model_for(weights), tmp_path / "tar", "unpack it yourself")
    with tarfile.open(tmp_path / "tar") as tar:
        (tmp_path / "unpacked").write_bytes(tar.extractfile(tar.next()).read())
    torch.save(torch.load(tmp_path / "zip"), tmp_path / "saved again")
    for name in "unpacked", "saved again":
        model = model_for(weights)
        ddpfix.load_checkpoint(model, tmp_path / name)
        assert_holds(model, weights)


def test_one_name_for_a_file_and_a_folder(tmp_path):
    (tmp_path / "archive").write_bytes(tar_of({"a": b"1", "a/pytorch_model.bin": b"2"}))
    assert_refused(Net(), tmp_path / "archive", "one name for a file and for a folder")


UNDER_LIMITS = """
import resource, sys
import ddpfix, torch

torch.set_num_threads(1)
model = torch.nn.Linear(1, 2**23, bias=False)
ddpfix.load_checkpoint(torch.nn.Linear(1, 1, bias=False), "small")

def attempt(name, kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        ddpfix.load_checkpoint(model, name)
    except Exception as error:
        print(type(error).__name__, error)
    resource.setrlimit(kind, before)
    ddpfix.load_checkpoint(model, name)

for name in "zip", "tar", "safe":
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    attempt(name, resource.RLIMIT_AS, used + 2**23)
attempt("tar", resource.RLIMIT_FSIZE, 2**20)
model.register_load_state_dict_post_hook(lambda *_: None)  # so the old weights are kept on disk
attempt("zip", resource.RLIMIT_FSIZE, 2**20)
"""


@needs_safe_pickles
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lack_of_memory_or_disk_is_not_blamed_on_the_file(tmp_path):
    weights = zeros(2**25)
    torch.save(weights, tmp_path / "zip")
    save_archive(weights, tmp_path / "tar")
    save_safetensors(weights, tmp_path / "safe")
    save_safetensors(zeros(4), tmp_path / "small")
    # A fixed threshold makes glibc return what it frees, so that the next attempt has no spare memory.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-c", UNDER_LIMITS]
    lines = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
    assert [line.split()[0] for line in lines] == ["MemoryError"] * 3 + ["OSError"] * 2, lines
    assert all("not enough memory" in line for line in lines[:3])
    assert all("not enough disk space" in line and "TMPDIR" in line for line in lines[3:])
