"""`DDPFIX_LOG=debug` in one process."""

import ddpfix

from .parity import Net, batch, model_of


def test_it_names_the_engine_and_each_trials_verdict(two_gpus, monkeypatch, capsys, recwarn):
    monkeypatch.setenv("DDPFIX_LOG", "debug")
    ddpfix.prepare(Net().cuda())(batch(0))
    ddpfix.prepare(model_of(lambda net, x: net.first(x).cumsum(0))().cuda())(batch(0))
    monkeypatch.delenv("DDPFIX_LOG")
    ddpfix.prepare(Net().cuda())(batch(0))
    lines = [line.partition(" rank 0] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert [line for line in lines if line] == [
        "Net.forward: DataParallelEngine",
        "trial: the split gives the one-device result",
        "Model.forward: DataParallelEngine",
        "trial: run whole, since it changes when the call is split (output)",
    ]
