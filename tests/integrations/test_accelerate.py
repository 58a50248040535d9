"""Accelerate on two ranks."""

import pytest
import torch
from torch.utils.data import DataLoader

import ddpfix

from ..cases import CASES
from ..oracle import assert_same_weights, differing_weights, reference_weights, trained_weights
from ..ranks import launch
from . import models
from .checks import assert_names_the_fault, assert_trained_right, exchanges_of, matrix, observed
from .models import FOR_RANKS, SAMPLES, STEPS, dataset, one_device_weights, optimizer_for
from .processes import in_one_process, on_ranks

accelerate = pytest.importorskip("accelerate")

PLACES = ["first", "before", "after"]  # before Accelerator(), then before or after accelerator.prepare
# Accelerate hands back torch's DDP, which lacks the model's methods and has other keys. These two raise.
NEED_THE_MODEL_ITSELF = {"training_through_own_method", "checkpoint_from_single_gpu"}
SAMPLE_CASES = [
    name for name, case in CASES.items() if "ddp" in case.engines and name not in NEED_THE_MODEL_ITSELF
]


def set_up(kind, place, *, micro_steps=1, **settings):
    plain = model = kind()
    if place == "first":
        model = ddpfix.prepare(model)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=micro_steps, **settings)
    if place == "before":
        model = ddpfix.prepare(model)
    loader = DataLoader(dataset(), SAMPLES // accelerator.num_processes // micro_steps)
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), loader)
    if place == "after":
        model = ddpfix.prepare(model)

    def step(index):
        plain.before_step(plain, index)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(plain.loss_of(model, plain, batch))
                optimizer.step()
                optimizer.zero_grad()

    return accelerator, plain, model, step


def train(kind, place, **settings):
    _, plain, _, step = set_up(kind, place, **settings)
    with observed(plain, prepared=place is not None) as result:
        for index in range(STEPS):
            step(index)
    return result


@pytest.mark.parametrize(
    ("kind", "place", "micro_steps"),
    matrix(
        FOR_RANKS,
        PLACES,
        [1, 2],
        in_ci=[
            (models.Healthy, "before", 2),
            (models.Stray, "first", 1),
            (models.Branch, "after", 2),
            (models.Bypass, "before", 1),
        ],
    ),
)
def test_trains_to_the_one_device_weights(kind, place, micro_steps):
    results = on_ranks(train, kind, place, micro_steps=micro_steps)
    assert_trained_right(results, one_device_weights(kind()), steps=exchanges_of(kind, micro_steps, place))
    assert_names_the_fault(results, kind)


def test_the_count_of_exchanges_is_that_of_stock_ddp():
    for result in on_ranks(train, models.Healthy, None, micro_steps=2):
        assert_same_weights(result.weights, one_device_weights(models.Healthy()))
        assert result.exchanges == STEPS


@pytest.mark.long
@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("kind", [kind for kind in FOR_RANKS if kind.finding])
def test_stock_gets_the_fault_wrong(kind):
    search = accelerate.DistributedDataParallelKwargs(find_unused_parameters=kind is models.Outside)
    outcomes = launch(lambda rank: train(kind, None, kwargs_handlers=[search]), on_gpus=True)
    reference = one_device_weights(kind())
    assert any(each.error or differing_weights(each.value.weights, reference) for each in outcomes)


@pytest.mark.long
@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("name", SAMPLE_CASES)
def test_sample_case(name, place):
    def run():
        accelerator = accelerate.Accelerator()

        def wrap(model):
            if place == "before":
                return accelerator.prepare(ddpfix.prepare(model))
            return ddpfix.prepare(accelerator.prepare(model))

        return trained_weights(CASES[name], wrap, accelerator.process_index)

    for weights in on_ranks(run):
        assert_same_weights(weights, reference_weights(CASES[name], ranks=2))


@pytest.mark.parametrize(
    ("precision", "place"), matrix(["bf16", "fp16"], PLACES, in_ci=[("bf16", "before"), ("fp16", "after")])
)
def test_mixed_precision_gives_what_stock_gives_a_healthy_model(precision, place):
    stock, _ = on_ranks(train, models.Healthy, None, mixed_precision=precision)
    uncast = one_device_weights(models.Healthy())
    assert max(abs(stock.weights[name] - uncast[name]).max() for name in uncast) > 1e-6
    results = on_ranks(train, models.Unused, place, mixed_precision=precision)
    untouched = one_device_weights(models.Unused(), steps=0)
    assert_trained_right(results, {**untouched, **stock.weights})


@pytest.mark.parametrize(
    ("place", "precision"), matrix(PLACES, ["no", "bf16"], in_ci=[("before", "no"), ("after", "bf16")])
)
def test_unwrap_model_gives_the_users_model_and_training_goes_on(place, precision):
    def run(place):
        accelerator, plain, model, step = set_up(models.Healthy, place, mixed_precision=precision)
        with observed(plain, prepared=place is not None) as result:
            for index in range(STEPS):
                step(index)
                unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=index < 2)
                assert isinstance(unwrapped, models.Healthy)
                assert list(unwrapped.state_dict()) == list(models.Healthy().state_dict())
                assert list(accelerator.get_state_dict(model)) == list(unwrapped.state_dict())
                if accelerator.is_main_process:
                    unwrapped(torch.ones(2, models.WIDTH).cuda(), torch.tensor([0, 1]).cuda())
        return result

    assert_trained_right(on_ranks(run, place), on_ranks(run, None)[0].weights)


@pytest.mark.parametrize(("saved", "loaded"), matrix([*PLACES, None], PLACES, in_ci=[("before", "after")]))
def test_resumes_from_save_state(saved, loaded, tmp_path):
    def first_half():
        accelerator, _, _, step = set_up(models.Healthy, saved)
        for index in range(STEPS // 2):
            step(index)
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()

    def second_half():
        accelerator, plain, _, step = set_up(models.Healthy, loaded)
        accelerator.load_state(tmp_path)
        with observed(plain) as result:
            for index in range(STEPS // 2, STEPS):
                step(index)
        return result

    on_ranks(first_half)
    assert_trained_right(on_ranks(second_half), one_device_weights(models.Healthy()), steps=STEPS // 2)


@pytest.mark.parametrize("place", PLACES)
def test_one_process_stays_on_the_gpu_that_accelerate_chose(place):
    (result,) = in_one_process(train, models.Stray, place)
    assert_same_weights(result.weights, one_device_weights(models.Stray()))
    assert (result.devices, result.report.engine) == ({"cuda:0"}, "none")
