"""A script for real launchers: `python -m tests.integrations.launched FRAMEWORK FAULT FOLDER [SETTINGS]`.

Each rank writes its result to FOLDER.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import ddpfix

from ..oracle import assert_same_weights, weights_of
from . import models
from .checks import observed


def save(result, folder):
    Path(folder, f"rank-{os.environ['LOCAL_RANK']}").write_bytes(pickle.dumps(result))


def results_in(folder):
    return [pickle.loads(Path(folder, f"rank-{rank}").read_bytes()) for rank in range(2)]


def trainer(kind, folder):
    from .test_trainer import train

    save(train(kind, models.dataset(), folder), folder)


def accelerate(kind, folder):
    from .test_accelerate import train

    save(train(kind, "first", micro_steps=2), folder)


def notebook(kind, folder):
    """The model is prepared in one cell, and the processes are forked in a later one."""
    from accelerate import notebook_launcher

    from ..ranks import free_port
    from .test_accelerate import train

    model = ddpfix.prepare(kind())
    notebook_launcher(
        lambda: save(train(lambda: model, "first"), folder), num_processes=2, use_port=str(free_port())
    )


def fabric(kind, folder):
    from .test_fabric import train

    save(train(kind, "first", micro_steps=2), folder)


def lightning(kind, folder, strategy, style):
    import lightning

    from .lightning_task import fit, task_for

    task = task_for(kind, "task", manual=style == "manual")
    hooks = _Observer(folder)
    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_start=hooks.start, on_train_end=hooks.end)
    fit(task, folder, strategy=strategy, callbacks=[callback])
    # After ddp_spawn, this process has the first rank's weights.
    assert_same_weights(weights_of(task.net), models.one_device_weights(kind()))


class _Observer:
    """It runs in the ranks, which under ddp_spawn do not return to the script."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, trainer, task):
        self.block = contextlib.ExitStack()
        self.result = self.block.enter_context(observed(task.net, prepared=False))

    def end(self, trainer, task):
        self.block.close()
        self.result.report = ddpfix.report(task)
        save(self.result, self.folder)


if __name__ == "__main__":
    framework, fault, folder, *settings = sys.argv[1:]
    globals()[framework](getattr(models, fault), folder, *settings)
