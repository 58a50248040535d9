"""torch.compile compiles no function of ddpfix's, since all layers and models share those."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpfix

from ..ranks import run_ranks


class Checkpointed(nn.Module):
    """Each block has another width, and so needs another version of any function that all of them call."""

    def __init__(self):
        super().__init__()
        widths = range(2, 12)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(n, n + 1), nn.BatchNorm1d(n + 1)) for n in widths)

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=index % 2 == 0)
        return self.blocks[-1][1](x.tanh())


def test_ranks_compile_no_function_of_ddpfixs():
    def run(rank):
        torch._dynamo.reset()
        counters, compiled = torch._dynamo.utils.counters, torch._dynamo.utils.orig_code_map
        counters.clear()
        x = torch.randn(4, 2, requires_grad=True)
        # torch's own forward is compiled only through a wrapper.
        torch.compile(ddpfix.prepare(nn.Linear(2, 2)), backend="eager")(x).sum().backward()
        calls = counters["stats"]["calls_captured"]
        model = ddpfix.prepare(Checkpointed(), sync_batch_norm=True)
        torch.compile(model, backend="eager")(x).sum().backward()
        return calls, {code.co_filename for code in compiled.values.values()}

    for calls, files in run_ranks(run, group=True):
        assert calls == 1
        assert files or torch.__version__ < (2, 5)  # 2.4 compiles nothing under a function mode
        assert [file for file in files if Path(file).is_relative_to(Path(ddpfix.__file__).parent)] == []
