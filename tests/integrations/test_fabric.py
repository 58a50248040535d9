"""Lightning Fabric on two ranks."""

import pytest
from torch.utils.data import DataLoader

import ddpfix

from ..oracle import assert_same_weights, weights_of
from . import models
from .checks import assert_names_the_fault, assert_trained_right, exchanges_of, matrix, observed
from .models import FOR_RANKS, SAMPLES, STEPS, dataset, one_device_weights, optimizer_for
from .processes import in_one_process, on_ranks

lightning = pytest.importorskip("lightning")

PLACES = ["first", "before", "after"]  # before launch(), then before or after setup()


def train(kind, place, *, micro_steps=1, file=None, **settings):
    plain = model = kind()
    if place == "first":
        model = ddpfix.prepare(model)
    fabric = lightning.Fabric(**{"accelerator": "gpu", "strategy": "ddp", "devices": 2, **settings})
    fabric.launch()
    if place == "before":
        model = ddpfix.prepare(model)
    model, optimizer = fabric.setup(model, optimizer_for(model))
    if place == "after":
        model = ddpfix.prepare(model)
    loader = fabric.setup_dataloaders(DataLoader(dataset(), SAMPLES // fabric.world_size // micro_steps))
    with observed(plain, prepared=False) as result:
        for step in range(STEPS):
            plain.before_step(plain, step)
            optimizer.zero_grad()
            for index, batch in enumerate(loader, start=1):
                with fabric.no_backward_sync(model, enabled=index < micro_steps):
                    fabric.backward(plain.loss_of(model, plain, batch) / micro_steps)
            optimizer.step()
    if file is not None:
        fabric.save(file, {"model": model})
        fabric.load(file, {"model": model})
    result.report = place and ddpfix.report(model)
    return result


@pytest.mark.parametrize(
    ("kind", "place", "micro_steps"),
    matrix(
        FOR_RANKS,
        PLACES,
        [1, 2],
        in_ci=[(models.Healthy, "after", 2), (models.Outside, "before", 1), (models.Unfrozen, "first", 2)],
    ),
)
def test_trains_to_the_one_device_weights(kind, place, micro_steps):
    results = on_ranks(train, kind, place, micro_steps=micro_steps)
    assert_trained_right(results, one_device_weights(kind()), steps=exchanges_of(kind, micro_steps, place))
    assert_names_the_fault(results, kind)


@pytest.mark.long
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_precision_gives_what_stock_gives(precision, place):
    stock, _ = on_ranks(train, models.Healthy, None, precision=precision)
    assert_trained_right(on_ranks(train, models.Healthy, place, precision=precision), stock.weights)


@pytest.mark.parametrize(("place",), matrix(PLACES, in_ci=[("after",)]))
def test_saves_the_plain_models_keys(place, tmp_path):
    on_ranks(train, models.Healthy, place, file=tmp_path / "last.ckpt")
    plain = models.Healthy()
    assert not lightning.Fabric(accelerator="cpu").load(tmp_path / "last.ckpt", {"model": plain})
    assert_same_weights(weights_of(plain), one_device_weights(models.Healthy()))


@pytest.mark.parametrize(("place",), matrix(PLACES, in_ci=[("before",), ("after",)]))
def test_one_device_stays_one_device(place):
    (result,) = in_one_process(train, models.Stray, place, strategy="auto", devices=1)
    assert_same_weights(result.weights, one_device_weights(models.Stray()))
    assert (result.devices, result.report.engine) == ({"cuda:0"}, "none")
