"""The rules that turn chunks' results into the whole batch's, on the CPU and with no model."""

import pytest
import torch
from torch.nn import functional

from ddpfix.batch.chunk import ChunkResult
from ddpfix.batch.gather import ops
from ddpfix.batch.gather.guessed import GuessingGatherer
from ddpfix.batch.gather.learned import LearningGatherer, RuleGatherer
from ddpfix.batch.gather.reductions import ReductionTrace

SIZES = (3, 2)


def run(function, x):
    with ReductionTrace(keeps_samples=True) as trace:
        return ChunkResult(x.device, function(x), trace=trace)


def chunks_of(function, x):
    return [run(function, part) for part in x.split(SIZES)]


def samples(seed):
    return torch.randn(sum(SIZES), 4, generator=torch.Generator().manual_seed(seed))


def learned(function):
    chunks, whole = chunks_of(function, samples(0)), run(function, samples(0))
    learner = LearningGatherer(chunks, SIZES, {}, whole, 1e-5)
    learner.gather([chunk.result for chunk in chunks], "output", whole.result)
    return learner.rules


def gathered(rules, function, x):
    chunks = chunks_of(function, x)
    return RuleGatherer(chunks, SIZES, {}, rules).gather([chunk.result for chunk in chunks], "output")


def labels_of(x):
    return x.argmax(1).where(x[:, 0] > -1, -100)


FUNCTIONS = {
    "rows": lambda x: x * 2,
    "columns": lambda x: x.T,
    "mean over samples": lambda x: x.mean(0),
    "total over samples": lambda x: x.sum(0),
    "largest": lambda x: x.max(),
    "mean of a selection": lambda x: x[x > 0].mean(),
    "root of a mean plus a total": lambda x: x.square().mean().sqrt() + x.sum(),
    "ratio of totals": lambda x: x.relu().sum() / (x > 0).sum(),
    "labelled": lambda x: functional.cross_entropy(x, labels_of(x)),
    "nested": lambda x: {"rows": list(x), "pair": (x, len(x)), "constant": torch.ones(2)},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules_from_one_batch_give_the_value_of_another(name):
    function = FUNCTIONS[name]
    torch.testing.assert_close(gathered(learned(function), function, samples(1)), function(samples(1)))


def test_a_gathered_scalar_has_the_whole_batchs_gradient():
    function, x = FUNCTIONS["root of a mean plus a total"], samples(1).requires_grad_()
    ours, expected = (
        torch.autograd.grad(each, x) for each in (gathered(learned(function), function, x), function(x))
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("function", [lambda x: x.cumsum(0), lambda x: x.std(), lambda x: x @ x.T])
def test_no_rule_is_found_where_samples_depend_on_each_other(function):
    with pytest.raises(ops.CannotGather) as raised:
        learned(lambda x: {"mixed": function(x)})
    assert raised.value.path.startswith("output['mixed']")


def test_a_part_that_no_trial_saw_is_refused():
    with pytest.raises(ops.CannotGather, match="no trial"):
        gathered(learned(lambda x: {"a": x}), lambda x: {"a": x, "b": x + 1}, samples(1))


def test_a_chunk_with_nothing_to_count_does_not_make_the_mean_nan():
    values = [torch.tensor(2.0), torch.tensor(float("nan")), torch.tensor(5.0)]
    assert ops.counted_mean(ops.LeafValues(values, (1, 1, 1), counts=[2, 0, 1])).item() == pytest.approx(3)


def test_padding_and_accumulation():
    padded = ops.Concatenate(0, fill=-1)(ops.LeafValues([torch.ones(1, 1), torch.ones(1, 2)], (1, 1)))
    assert padded.tolist() == [[1, -1], [1, 1]]
    assert ops.accumulated(ops.LeafValues([13, 12], SIZES, old=10)) == 15


def test_a_guess_prefers_the_dimension_that_the_input_was_divided_along():
    chunks = [run(lambda x: x.T, part) for part in samples(0)[:4].split(2)]
    results = [chunk.result[:2] for chunk in chunks]
    assert GuessingGatherer(chunks, (2, 2), {}, dim=1).gather(results, "output").shape == (2, 4)


def test_time_and_batch_flattened_into_one_dimension():
    def flatten(x):
        return x.T.flatten()

    torch.testing.assert_close(gathered(learned(flatten), flatten, samples(1)), flatten(samples(1)))


def test_a_mean_over_other_elements_is_no_match_however_near_it_comes():
    with pytest.raises(ops.CannotGather):
        learned(lambda x: (1 + 1e-7 * (x @ x.T)).mean().add(0))
