"""Where a framework shards the model, ddpfix steps aside and says so."""

import pytest
import torch
from torch.utils.data import default_collate

import ddpfix

from . import models
from .checks import matrix, observed
from .models import STEPS, dataset, one_device_weights, optimizer_for
from .processes import on_ranks


def on_gpu(samples):
    return {name: value.cuda() for name, value in default_collate(samples).items()}


def loop(model, optimizer, backward):
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(model(**on_gpu(dataset()[torch.distributed.get_rank() :: 2]))["loss"])
        optimizer.step()
    return model


def accelerate(before, after, folder, settings=(("use_orig_params", True),)):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(**dict(settings)))
    model = before(models.Healthy())
    model, optimizer = accelerator.prepare(model, optimizer_for(model))
    return loop(after(model), optimizer, accelerator.backward)


def accelerate_fsdp2(before, after, folder):
    return accelerate(before, after, folder, {"fsdp_version": 2})


def fabric(before, after, folder):
    import lightning

    fabric = lightning.Fabric(accelerator="gpu", strategy="fsdp", devices=2)
    fabric.launch()
    model = before(models.Healthy())
    model, optimizer = fabric.setup(model, optimizer_for(model))
    return loop(after(model), optimizer, fabric.backward)


def lightning(before, after, folder):
    from .lightning_task import Task, loader, trainer_for

    trainer = trainer_for(folder, strategy="fsdp")
    trainer.strategy.teardown = lambda: None  # it would take the shards off the GPUs
    trainer.fit(after(before(Task(models.Healthy()))), loader(8))
    return trainer.strategy.model


def trainer(before, after, folder):
    from .trainers import trainer_for

    trainer = trainer_for(after(before(models.Healthy())), dataset(), folder, fsdp="full_shard")

    def create_optimizer(*_, **__):  # it has to come after the sharding
        trainer.optimizer = trainer.optimizer or optimizer_for(trainer.model)
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer
    trainer.train()
    return trainer.model_wrapped


PACKAGES = {fabric: "lightning", lightning: "lightning", trainer: "transformers"}


@pytest.mark.parametrize(
    ("train", "place"),
    [
        *matrix([accelerate, accelerate_fsdp2, fabric], ["before", "after"], in_ci=[(accelerate, "before")]),
        *matrix([lightning, trainer], ["before"], in_ci=[]),
    ],
)
def test_steps_aside_for_fsdp(train, place, tmp_path):
    pytest.importorskip(PACKAGES.get(train, "accelerate"))

    def run(place):
        steps = [ddpfix.prepare if place == each else lambda model: model for each in ("before", "after")]
        with observed(torch.nn.Identity(), prepared=False) as result:
            model = train(*steps, tmp_path)
        result.report = place and ddpfix.report(model)
        result.seen["logits"] = model(**on_gpu(dataset()))["logits"]
        return result

    alone = models.Healthy()
    one_device_weights(alone)
    # gloo scatters by way of an all-reduce, so the count to match is not always zero.
    for result, stock in zip(on_ranks(run, place), on_ranks(run, None), strict=True):
        torch.testing.assert_close(result.seen["logits"], alone(**default_collate(dataset()))["logits"])
        assert (result.report.engine, result.exchanges) == ("none", stock.exchanges)
        assert result.findings == {"left-as-it-is"}
        assert "sharded" in result.report.findings[0].problem
