"""DeepSpeed exchanges the gradients itself at every stage. It runs on the CPU here."""

import importlib.util

import pytest
import torch
from torch.utils.data import default_collate

import ddpfix

from ..ranks import run_ranks
from . import models
from .checks import observed
from .models import SAMPLES, STEPS, dataset, one_device_weights, optimizer_for

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]


def train(rank, stage, place):
    import deepspeed

    model = ddpfix.prepare(models.Healthy()) if place == "before" else models.Healthy()
    config = {
        "train_micro_batch_size_per_gpu": SAMPLES // 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)
    if place == "after":
        engine = ddpfix.prepare(engine)
    with observed(torch.nn.Identity(), prepared=False) as result:
        for _ in range(STEPS):
            engine.backward(engine(**default_collate(dataset()[rank::2]))["loss"])
            engine.step()
    with torch.no_grad():
        result.seen["logits"] = engine(**default_collate(dataset()))["logits"]
    result.report = place and ddpfix.report(engine)
    return result


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_steps_aside(stage):
    def run(rank):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
        deepspeed.init_distributed("gloo")
        return [train(rank, stage, place) for place in (None, "before", "after")]

    alone = models.Healthy()
    one_device_weights(alone)
    settings = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
    for stock, *results in run_ranks(run, env=settings, limit=250):
        for result in results:
            torch.testing.assert_close(result.seen["logits"], alone(**default_collate(dataset()))["logits"])
            assert (result.report.engine, result.exchanges) == ("none", stock.exchanges)
            assert result.findings == {"left-as-it-is"}
            assert "DeepSpeed" in result.report.findings[0].problem
