import sys

import pytest

from ddpfix.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs the command in this process and in `tmp_path`, which saves an import of torch for each test."""
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("the command would start again, in place of pytest")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])

    def run(*words):
        capfd.readouterr()
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    yield run
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
