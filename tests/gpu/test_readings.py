"""The batch is found wherever it is, and overrides apply to just what they name."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ddpfix

from .parity import Net, batch, model_of, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")


class Detector(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.features, self.box = nn.Conv2d(channels, 4, 3), nn.Linear(4, 4)

    def forward(self, images, targets):
        guesses = self.box(torch.stack([self.features(image).mean((1, 2)) for image in images]))
        errors = [
            (guess - each["boxes"]).square().mean() for guess, each in zip(guesses, targets, strict=True)
        ]
        return {"loss": torch.stack(errors).mean()}


@pytest.mark.parametrize("options", [{}, {"split": {"images": 0, "targets": 0}}], ids=["guessed", "named"])
@pytest.mark.parametrize(
    ("channels", "count", "kind"), [(3, 4, list), (1, 4, list), (3, 3, list), (4, 4, tuple), (5, 2, list)]
)
def test_lists_of_images_and_of_targets(channels, count, kind, options):
    def loss(model, index):
        images = kind(batch(index + each, channels, 6 + each, 8) for each in range(count))
        return model(images, kind({"boxes": batch(each, count, 4)} for each in range(count)))["loss"]

    split_right(lambda: Detector(channels), loss, **options)


def test_a_list_of_feature_maps_that_looks_like_images():
    model = model_of(lambda net, maps: sum(net.first(each).mean(1) for each in maps))
    split_right(
        model, lambda model, index: model([batch(index, 3, 4, 8), batch(index, 3, 2, 8)]).square().mean()
    )


def test_a_batch_object_that_can_be_called():
    class Batch:
        def __init__(self, x):
            self.x = x

        def __call__(self):
            return vars(self).items()

    split_right(
        model_of(lambda net, data: net.first(data.x)), lambda model, index: model(Batch(batch(index))).sum()
    )


class WordModel(nn.Module):
    def __init__(self, batch_first=False):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 5, 2, batch_first=batch_first), nn.Linear(5, 9)

    def forward(self, words, state):
        states, state = self.lstm(words, state)
        return self.head(states).flatten(0, 1), state


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("rows", [2, 5])
def test_recurrent_state_and_flattened_scores(batch_first, is_named, rows):
    def loss(model, index):
        words = batch(index, 4 + index, rows, 8)
        state = batch(1, 2, rows, 5), batch(2, 2, rows, 5)
        scores, state = model(words.transpose(0, 1) if batch_first else words, state)
        return scores.square().mean(), scores, state

    options = {"split": {"words": int(not batch_first), "state": 1}} if is_named else {}
    split_right(lambda: WordModel(batch_first), loss, **options)


def test_time_major_input_as_long_as_the_batch_beside_a_batch_first_mask():
    model = model_of(lambda net, x, mask: net.first(x * mask.T[:, :, None]).cumsum(0))
    split_right(model, lambda model, index: model(batch(index, 4, 4, 8), batch(9, 4, 4)).square().mean())


def test_a_table_that_comes_before_the_batch():
    model = model_of(lambda net, table, x: net.first(x) @ table.T @ table)
    split_right(model, lambda model, index: model(batch(9, 5, 8), batch(index)).square().mean())


def test_adapted_weights_as_long_as_the_batch():
    def loss(model, index):
        adapted = {name: 0.9 * each for name, each in model.first.named_parameters()}
        return model(batch(index, 8, 8), adapted).square().mean()

    split_right(model_of(lambda net, x, adapted: net.second(functional.linear(x, **adapted))), loss)


def test_a_split_that_only_repeats_the_work_is_not_taken():
    model = model_of(lambda net, x, unused: net.first(x).cumsum(0))
    whole_with_warning(model, lambda model, index: model(batch(index), batch(0)).sum())


def test_an_index_in_gather_names_the_top_level_only():
    def loss(model, index):
        scores, state = model(batch(index, 6, 7, 8))
        return scores.sum(), state

    split_right(lambda: nn.Sequential(nn.LSTM(8, 5, 2, batch_first=True)), loss, gather={"0": 0, "1": 1})


def test_a_key_in_gather_prefers_the_top_level():
    def forward(net, x):
        return {"hidden": net.first(x).T, "extras": {"hidden": net.second(x), "deep": x.T}}

    def loss(model, index):
        result = model(batch(index))
        return result["hidden"].sum(), result

    run = split_right(model_of(forward), loss, gather={"hidden": 1, "deep": 1})
    assert "gather=" not in str(ddpfix.report(run.model))


def test_a_dimension_in_gather_that_gives_another_shape_is_named():
    run = train(Net, wrap=lambda model: ddpfix.prepare(model, split={"x": 0}, gather={"output": 1}))
    assert ["gather= names dim 1" in each for each in run.warnings] == [True]
    assert run.gpus == set()


def test_one_tensor_under_two_names_is_divided_as_each_name_says():
    def loss(model, index):
        x = batch(index, 8, 8)
        return model(x, x).square().mean()

    split_right(model_of(lambda net, x, table: net.first(x) @ table), loss, split={"table": None})


def test_a_split_that_changes_the_result_is_followed_with_a_warning_that_never_raises():
    model = model_of(lambda net, x: net.first(x).cumsum(0))
    run = train(model, wrap=lambda model: ddpfix.prepare(model, split={"x": 0}, strict=True))
    assert ["split= asks for" in each for each in run.warnings] == [True]
    assert run.gpus >= {0, 1}


def test_a_name_in_split_that_matches_nothing_is_noted():
    model = model_of(lambda net, data: net.first(data["x"]))
    run = split_right(model, lambda model, index: model({"x": batch(index)}).sum(), split={"data.y": None})
    assert "'data.y'" in str(ddpfix.report(run.model))
