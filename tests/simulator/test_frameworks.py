"""Trainer, Accelerate and Lightning on simulated GPUs, with nothing else of ddpfix."""

import pytest
import torch
from torch import nn

from ddpfix import simulate
from ddpfix.simulator import count_work

from ..oracle import fit, plain_sgd
from ..ranks import run_ranks

SAMPLES = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def weights_after_two_steps_on_the_cpu():
    model = Regression()
    fit(model, lambda *_: model(SAMPLES)["loss"].backward(), steps=2, optimizer=plain_sgd(model))
    return model.layer.weight.detach()


def with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    model = Regression()
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        optim="sgd",
        max_grad_norm=0,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=[{"x": x} for x in SAMPLES]).train()
    return model.layer.weight


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerator, plain = Accelerator(), Regression()
    model, optimizer, loader = accelerator.prepare(
        plain, torch.optim.SGD(plain.parameters(), lr=0.1), torch.utils.data.DataLoader(SAMPLES, 4)
    )
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
    assert accelerator.gather(batch).cpu().equal(SAMPLES)
    return plain.layer.weight


def with_lightning(folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    task = Task()
    trainer = lightning.Trainer(
        accelerator="gpu", strategy="ddp", devices=2, max_epochs=2, logger=False, default_root_dir=folder
    )
    trainer.fit(task, torch.utils.data.DataLoader(SAMPLES, 4))
    return task.model.layer.weight


def test_trainer_uses_both_gpus_of_one_process(tmp_path):
    def run(rank):
        with simulate(2), count_work() as work:
            return with_trainer(tmp_path), dict(work)

    no_launcher = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"])
    ((weights, work),) = run_ranks(run, ranks=1, env=no_launcher)
    assert work == {"cuda:0": 2, "cuda:1": 2}
    torch.testing.assert_close(weights, weights_after_two_steps_on_the_cpu())


@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_each_rank_trains_on_its_own_gpu(train, tmp_path):
    def run(rank):
        with count_work() as work:
            return train(tmp_path), dict(work), torch.distributed.get_backend()

    for rank, (weights, work, backend) in enumerate(run_ranks(run, on_gpus=True)):
        assert (work, backend) == ({f"cuda:{rank}": 2}, "nccl")
        torch.testing.assert_close(weights, weights_after_two_steps_on_the_cpu())
