"""`save` and `rank`."""

import io
import threading

import pytest
import torch
import torch.distributed as dist

import ddpfix

from ..ranks import run_ranks


def check_saving(rank, folder):
    path = folder / "best.pt"
    for version in range(3):
        ddpfix.save({"rank": rank, "weights": torch.full((100_000,), version)}, path)
        saved = torch.load(path, weights_only=True)
        assert (saved["rank"], saved["weights"][-1]) == (0, version)
    with pytest.raises((TypeError, RuntimeError), match="cannot pickle"):
        ddpfix.save([torch.ones(1), threading.Lock()], path)
    assert torch.load(path, weights_only=True)["weights"][0] == 2
    with pytest.raises(FileNotFoundError, match=r"missing/best\.pt"):
        ddpfix.save(1, folder / "missing" / "best.pt")
    assert [each.name for each in folder.iterdir()] == ["best.pt"]


def test_alone(tmp_path):
    check_saving(0, tmp_path)
    with pytest.raises(TypeError, match="path"):
        ddpfix.save(1, io.BytesIO())


def test_on_ranks(tmp_path):
    def run(rank):
        assert (ddpfix.rank(), dist.is_initialized()) == (rank, False)
        check_saving(rank, tmp_path)
        path = tmp_path / f"{rank}.pt"
        with pytest.raises(RuntimeError, match=r"different paths.*0\.pt' on rank 0.*1\.pt' on rank 1"):
            ddpfix.save(1, path)
        ddpfix.save(1, ddpfix.gather([path])[0])
        return ddpfix.rank(), (tmp_path / "0.pt").exists()

    assert run_ranks(run, ranks=3) == [(0, True), (1, True), (2, True)]


def test_a_link_and_the_mode_are_kept(tmp_path):
    target, link = tmp_path / "target.pt", tmp_path / "link.pt"
    target.touch(0o600)
    link.symlink_to(target)
    ddpfix.save(7, str(link))
    assert link.is_symlink()
    assert (torch.load(target, weights_only=True), target.stat().st_mode & 0o777) == (7, 0o600)
