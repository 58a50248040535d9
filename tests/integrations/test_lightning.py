"""Lightning's Trainer on two ranks that torchrun would have started."""

import pytest

from ..oracle import assert_same_weights
from . import models
from .checks import assert_names_the_fault, assert_trained_right, matrix, observed
from .models import FOR_RANKS, STEPS, one_device_weights
from .processes import in_one_process, on_ranks

pytest.importorskip("lightning")

from .lightning_task import Task, fit, loader, task_for, trainer_for


def train(kind, place, folder, *, manual=False, checkpoint=None, **settings):
    task = task_for(kind, place, manual=manual)
    with observed(task.net, prepared=False) as result:
        fit(task, folder, checkpoint=checkpoint, **settings)
    result.report = task.report()
    return result


@pytest.mark.parametrize(
    ("kind", "place", "style"),
    matrix(
        FOR_RANKS,
        ["task", "inner"],
        ["automatic", "accumulating", "manual"],
        in_ci=[
            (models.Healthy, "task", "accumulating"),
            (models.Unused, "task", "manual"),
            (models.Reentrant, "task", "automatic"),
            (models.Stray, "inner", "automatic"),
        ],
    ),
)
def test_trains_to_the_one_device_weights(kind, place, style, tmp_path):
    micro_steps = 2 if style == "accumulating" else 1
    results = on_ranks(train, kind, place, tmp_path, manual=style == "manual", micro_steps=micro_steps)
    assert_trained_right(results, one_device_weights(kind()))
    if kind not in (models.Outside, models.Bypass):  # training_step is the forward that DDP sees
        assert_names_the_fault(results, kind)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_precision_gives_what_stock_gives(precision, tmp_path):
    stock, _ = on_ranks(train, models.Healthy, None, tmp_path, precision=precision)
    assert_trained_right(
        on_ranks(train, models.Healthy, "task", tmp_path, precision=precision), stock.weights
    )


def test_validates_first_then_saves_and_resumes(tmp_path):
    def first_half():
        task = task_for(models.Unused, "task")
        trainer = trainer_for(tmp_path, steps=STEPS // 2)
        (before,) = trainer.validate(task, loader(8), verbose=False)
        trainer.fit(task, loader(8), loader(8))
        trainer.save_checkpoint(tmp_path / "half.ckpt")
        (after,) = trainer.validate(task, loader(8), verbose=False)
        assert after["loss"] < before["loss"]
        assert [each.shape for each in trainer.predict(task, loader(8))] == [(8, 3)]

    on_ranks(first_half)
    plain = Task.load_from_checkpoint(tmp_path / "half.ckpt", net=models.Unused(), map_location="cpu")
    assert_same_weights(
        one_device_weights(plain.net, steps=0), one_device_weights(models.Unused(), steps=STEPS // 2)
    )
    results = on_ranks(train, models.Unused, "task", tmp_path, checkpoint=tmp_path / "half.ckpt")
    assert_trained_right(results, one_device_weights(models.Unused()), steps=STEPS // 2)


@pytest.mark.parametrize("place", ["task", "inner"])
def test_one_device_stays_one_device(place, tmp_path):
    (result,) = in_one_process(train, models.Stray, place, tmp_path, strategy="auto", devices=[1])
    assert_same_weights(result.weights, one_device_weights(models.Stray()))
    assert (result.devices, result.report.engine) == ({"cuda:1"}, "none")
