"""Under Trainer, the weights and the logged losses are those of the same script on one GPU."""

import functools

import pytest

from ..oracle import assert_same_weights, differing_weights
from .processes import in_one_process, on_ranks

pytest.importorskip("transformers", minversion="4.57")
pytest.importorskip("accelerate")
pytest.importorskip("peft")

from .pipelines import PIPELINES, run, stock

STARTS = [in_one_process, on_ranks]
on_one_gpu = functools.partial(in_one_process, gpu_count=1)

# A case is a pipeline, its number of samples, and its micro-batches to a step. In batches of 8, the last of
# 17 samples leaves one rank none, and the last of 22 leaves it half a batch.
IN_CI = [
    ("classifier", 17, 1),
    ("tagger", 22, 2),
    ("question_answering", 22, 1),
    ("prepare_then_lora", 19, 2),
    ("share_and_mean", 22, 2),
    ("dice", 17, 1),
    ("class_weights", 22, 1),
    ("in_batch_negatives", 19, 1),
    ("scales_for_ranks", 22, 1),
    ("label_smoothing", 17, 2),
    ("model_init", 22, 1),
]
EVERY_CASE = [(name, *shape) for name in PIPELINES for shape in [(17, 1), (22, 2)]]


def run_all(cases, **keywords):
    return [run(name, count, gradient_accumulation_steps=steps, **keywords) for name, count, steps in cases]


def assert_as_on_one_gpu(results, expected):
    assert set().union(*(result.devices for result in results)) == {"cuda:0", "cuda:1"}
    for result in results:
        assert result.seen["warnings"] == []
        assert result.seen["losses"] == pytest.approx(expected.seen["losses"], abs=2e-4, rel=1e-4)
        assert_same_weights(result.weights, expected.weights)


def long_groups(size=8):
    cases = [case for case in EVERY_CASE if case not in IN_CI]
    return [
        pytest.param(cases[start : start + size], id=f"from-{cases[start][0]}", marks=pytest.mark.long)
        for start in range(0, len(cases), size)
    ]


@pytest.mark.parametrize("cases", [pytest.param(IN_CI, id="sample"), *long_groups()])
def test_one_line_gives_the_one_gpu_weights(cases):
    """The cases share their processes, and each that fails is named."""
    (expected,), failures = on_one_gpu(run_all, cases, prepare=stock), []
    for start in STARTS:
        for case, reference, *results in zip(cases, expected, *start(run_all, cases), strict=True):
            try:
                assert_as_on_one_gpu(results, reference)
            except AssertionError as error:
                failures.append(f"{start.__name__} {case}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.long
@pytest.mark.parametrize("start", STARTS)
def test_stock_differs_from_one_gpu(start):
    expected = on_one_gpu(run, "tagger", 22, stock)[0]
    assert differing_weights(start(run, "tagger", 22, stock)[0].weights, expected.weights)
