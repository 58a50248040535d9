"""A LightningModule around one of the models."""

import lightning
from torch.utils.data import DataLoader

import ddpfix

from .models import SAMPLES, STEPS, dataset, optimizer_for


class Task(lightning.LightningModule):
    def __init__(self, net, manual=False):
        super().__init__()
        self.net = net
        self.automatic_optimization = not manual

    def forward(self, x, labels):
        return self.net(x, labels)

    def on_train_epoch_start(self):
        self.net.before_step(self.net, self.current_epoch)

    def training_step(self, batch, index):
        loss = self.net.loss_of(self, self.net, batch)
        if self.automatic_optimization:
            return loss
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def validation_step(self, batch, index):
        self.log("loss", self(**batch)["loss"], sync_dist=True)

    def predict_step(self, batch, index):
        return self(**batch)["logits"]

    def configure_optimizers(self):
        return optimizer_for(self)

    def report(self):
        try:
            return ddpfix.report(self)
        except ValueError:
            return None


def task_for(kind, place, *, manual=False):
    """`place` is what gets prepared: the "task", its "inner" network, or None."""
    task = Task(ddpfix.prepare(kind()) if place == "inner" else kind(), manual)
    return ddpfix.prepare(task) if place == "task" else task


def loader(batch_size):
    return DataLoader(dataset(), batch_size, shuffle=True)


def trainer_for(folder, *, steps=STEPS, micro_steps=1, **settings):
    return lightning.Trainer(
        **{"accelerator": "gpu", "strategy": "ddp", "devices": 2, **settings},
        max_epochs=steps,
        accumulate_grad_batches=micro_steps,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def fit(task, folder, *, checkpoint=None, micro_steps=1, **settings):
    trainer = trainer_for(folder, micro_steps=micro_steps, **settings)
    trainer.fit(task, loader(SAMPLES // trainer.num_devices // micro_steps), ckpt_path=checkpoint)
