"""Arguments are split, and results joined, to the one-device result."""

import traceback
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import ddpfix

from .parity import Net, assert_same, batch, model_of, plain_loss, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")


def labels(index, size):
    """All are labelled at first, so that the trial cannot tell a mean over samples from one over labels."""
    made = torch.arange(size) % 8
    made[size - index :] = -100
    return made.cuda()


def _two_terms(net, scores, target):
    loss = functional.cross_entropy(scores, target)
    loss += 0.5 * scores.abs().sum() + 0.1 * sum(weight.square().sum() for weight in net.parameters())
    return loss


def _masked(scores, target):
    mask = (target >= 0).float()
    return (scores[:, 0].square() * mask).sum() / mask.sum()


LOSSES = {
    "mean": lambda net, scores, target: scores.square().mean(),
    "sum": lambda net, scores, target: scores.square().sum(),
    "sum over batch size": lambda net, scores, target: scores.square().sum() / len(scores),
    "root of a mean": lambda net, scores, target: functional.mse_loss(scores, scores.detach() + 1).sqrt(),
    "norm": lambda net, scores, target: scores.norm(),
    "largest": lambda net, scores, target: scores.max(),
    "labelled": lambda net, scores, target: nn.CrossEntropyLoss(label_smoothing=0.1)(scores, target),
    "class weights": lambda net, scores, target: functional.nll_loss(
        scores, target, scores.new_tensor(range(1, 9))
    ),
    "masked": lambda net, scores, target: _masked(scores, target),
    "selected": lambda net, scores, target: scores[target >= 0].square().mean(),
    "counted by item": lambda net, scores, target: (
        scores[target >= 0].sum() / max((target >= 0).sum().item(), 1e-9)
    ),
    "stacked": lambda net, scores, target: torch.stack([_masked(scores, target), scores.sum()]).mean(),
    "one element": lambda net, scores, target: functional.cross_entropy(scores, target).unsqueeze(0),
    "two terms": _two_terms,
    "loop over samples": lambda net, scores, target: sum(row.square().mean() for row in scores) / len(scores),
}


@pytest.mark.parametrize("name", LOSSES)
def test_scalar_is_the_one_device_scalar(name):
    def loss(model, index):
        with torch.inference_mode():
            evaluated = model(batch(index), labels(index, 6))
        return model(batch(index), labels(index, 6)), evaluated, model(batch(index, 5, 8), labels(index, 5))

    model = model_of(lambda net, x, target: LOSSES[name](net, Net.forward(net, x), target))
    if name == "counted by item":  # a chunk with no target takes another branch
        assert_same(train(model, loss, ddpfix.prepare, steps=5), train(model, loss, steps=5))
    else:
        split_right(model, loss, steps=5)


def test_results_of_every_kind():
    Pair = namedtuple("Pair", "scores flat")

    def forward(net, x):
        scores = Net.forward(net, x)
        return SimpleNamespace(
            pair=Pair(scores, scores.flatten()),
            normal=torch.distributions.Normal(scores, scores.exp()),
            choice=torch.distributions.Categorical(logits=scores),
            plain={"names": [f"{row[0]:.2f}" for row in x], "count": len(x), "none": None, "text": "main"},
            tensors=[scores.T, scores[x[:, 0] > 0], net.second.weight, scores[:, :1].squeeze()],
            rows=list(scores),
            array=scores.detach().cpu().numpy(),
        )

    def loss(model, index):
        x = batch(index, 6 - index * 3 // 2, 8)
        out = model(x)
        assert (type(out.pair), out.normal.batch_shape) == (Pair, x.shape)
        assert out.tensors[2] is model.second.weight
        total = out.choice.entropy().mean() - out.normal.log_prob(x).mean()
        return total, out.pair, out.plain, out.tensors, out.rows, torch.tensor(out.array)

    split_right(model_of(forward), loss)


def test_arguments_of_every_kind():
    def forward(net, x, again, extras, *, weights, layer):
        assert x is again
        rows = torch.stack([row.mean(0) for row in extras.sequences])
        return layer(net.first(x + rows)) * torch.tensor(weights, device=x.device)[:, None] + extras.shift

    def loss(model, index):
        x = batch(index)
        extras = SimpleNamespace(sequences=[batch(n, n + 1, 8) for n in range(6)], shift=batch(9, 8))
        return model(x, x, extras, weights=np.arange(6, dtype="float32"), layer=model.second).square().mean()

    split_right(model_of(forward), loss)


def test_list_of_sequences_is_the_batch():
    def loss(model, index):
        return model([batch(n, 1 + (n + index) % 5, 8) for n in range(4)]).square().mean()

    split_right(model_of(lambda net, rows: pad_sequence([net.first(row) for row in rows], True, -1.0)), loss)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(8, 8, num_layers=2), nn.Linear(8, 8)

    def forward(self, x, hidden):
        states, hidden = self.rnn(x, hidden)
        return self.out(states), hidden


def recurrent_loss(model, index):
    states, hidden = model(batch(index, 6, 4, 8), batch(index, 2, 4, 8))
    return states.square().mean() + hidden.sum(), states, hidden


def test_time_major_input_and_its_state_are_split_with_or_without_an_override():
    assert split_right(Recurrent, recurrent_loss).findings == {"split-argument"}
    split_right(Recurrent, recurrent_loss, split={"x": 1, "hidden": 1})


def test_named_joins_are_the_users_choice():
    def forward(net, x):
        scores = net.first(x)
        return {"loss": (scores @ scores.T).mean(), "columns": scores.T}

    options = {"split": {"x": 0}, "gather": {"loss": "sum", "columns": 1}, "device_ids": [0, 1]}
    model = ddpfix.prepare(model_of(forward)(), **options)
    out, halves = model(batch(0)), model.first(batch(0)).chunk(2)
    torch.testing.assert_close(out["loss"], sum((half @ half.T).mean() for half in halves))
    torch.testing.assert_close(out["columns"], torch.cat(halves).T)
    assert not any("trial" in note for note in ddpfix.report(model).notes)


def test_strict_raises_in_place_of_the_warning():
    with pytest.raises(RuntimeError, match="runs-whole"):
        ddpfix.prepare(model_of(lambda net, x: net.first(x).cumsum(0))().cuda(), strict=True)(batch(0))


def test_interaction_behind_a_layer_that_starts_at_zero():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return super().forward(x + self.gate * x.mean(0))

    whole_with_warning(Model)


@pytest.mark.parametrize("switch", ["argument", "attribute"])
def test_branch_that_compares_samples_is_tried_when_it_is_chosen(switch):
    def forward(net, x, mode="plain"):
        return Net.forward(net, x - x.mean(0) if "centred" in (mode, net.mode) else x)

    def loss(model, index):
        mode = "centred" if index == 2 else "plain"
        model.mode = mode if switch == "attribute" else "plain"
        return model(batch(index), mode if switch == "argument" else "plain").square().mean()

    whole_with_warning(model_of(forward), loss)


def test_padding_is_joined_only_where_it_is_constant():
    def build(after):
        class Model(Net):
            def forward(self, x, lengths):
                packed = pack_padded_sequence(self.first(x), lengths, batch_first=True)
                return after(self, pad_packed_sequence(packed, batch_first=True, padding_value=2.0)[0])

        return Model

    def loss(model, index):
        return model(batch(index, 4, 5, 8), torch.tensor([5, 5, 5 - index, 5 - index])).square().mean()

    split_right(build(lambda net, padded: padded), loss)
    assert "output" in whole_with_warning(build(lambda net, padded: net.second(padded)), loss)


def test_result_that_cannot_be_joined_names_its_path():
    model = model_of(lambda net, x: {"later": (lambda: Net.forward(net, x))})
    warning = whole_with_warning(model, lambda model, index: model(batch(index))["later"]().sum())
    assert "output['later']" in warning
    assert "gather=" in warning


def test_model_that_insists_on_its_batch_size():
    whole_with_warning(model_of(lambda net, x: Net.forward(net, x.view(6, 8))))


def test_forward_that_takes_gradients_of_its_own():
    def forward(net, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(Net.forward(net, x).sum(), x, create_graph=True)[0]

    split_right(model_of(forward))


def test_noise_that_cannot_be_held_still_is_called_unchecked():
    model = model_of(lambda net, x: Net.forward(net, x + torch.poisson(torch.ones_like(x))))
    run = train(model, wrap=ddpfix.prepare)
    assert ["unchecked-split" in warning for warning in run.warnings] == [True]
    assert len(run.gpus) > 1


def test_forward_that_seeds_the_generators_runs_whole():
    def forward(net, x):
        torch.manual_seed(7)
        return Net.forward(net, x + torch.poisson(torch.ones_like(x)))

    assert "seeds" in whole_with_warning(model_of(forward))


def test_elementwise_noise_does_not_hide_a_wrong_split():
    run = train(model_of(lambda net, x: net.first(x + torch.randn_like(x)).cumsum(0)), wrap=ddpfix.prepare)
    assert ["runs-whole" in warning for warning in run.warnings] == [True]


def test_whole_batch_that_does_not_fit_is_split_unchecked():
    def forward(net, x):
        if len(x) > 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return Net.forward(net, x).square().mean()

    run = train(model_of(forward), lambda model, index: model(batch(index, 5, 8)), ddpfix.prepare)
    assert_same(run, train(Net, lambda model, index: model(batch(index, 5, 8)).square().mean()))
    assert ["unchecked" in warning for warning in run.warnings] == [True]


class Refused(Exception):
    def __init__(self, code, detail):
        super().__init__(code, detail)


@pytest.mark.parametrize("error", [Refused(1, "two"), KeyError("missing")])
@pytest.mark.parametrize("is_first_call", [True, False])
def test_exception_keeps_its_type_and_traceback(error, is_first_call):
    def forward(net, x):
        if x.isnan().any():
            raise error
        return net.first(x)

    model, x = ddpfix.prepare(model_of(forward)().cuda()), batch(0)
    if not is_first_call:
        model(x)
    with pytest.raises(type(error)) as raised:
        model(x.index_fill(0, torch.tensor([5]).cuda(), float("nan")))
    assert raised.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise error"
    assert model(x).shape == (6, 8)


@pytest.mark.parametrize("wrap", [ddpfix.prepare, lambda model: nn.DataParallel(ddpfix.prepare(model))])
def test_replicas_inherit_the_callers_modes(wrap):
    def forward(net, x):
        return net.first(x), x.new_full(
            (len(x),), torch.is_inference_mode_enabled() + 2 * torch.is_grad_enabled()
        )

    model = wrap(model_of(forward)().cuda())
    with torch.autocast("cuda", torch.bfloat16):
        assert model(batch(0))[0].dtype == torch.bfloat16
    for mode, expected in ((torch.inference_mode, 1), (torch.no_grad, 0), (torch.enable_grad, 2)):
        with mode():
            assert model(batch(0))[1].tolist() == [expected] * 6


def test_the_scripts_own_data_parallel_is_not_silently_wrong():
    def wrap(model):
        return nn.DataParallel(ddpfix.prepare(model))

    across = model_of(lambda net, x: net.first(x).cumsum(0))
    labelled = model_of(lambda net, x, target: functional.cross_entropy(net.first(x), target))
    assert ["foreign-split" in each for each in train(across, wrap=wrap).warnings] == [True]
    run = train(labelled, lambda model, index: model(batch(index), labels(index, 6)).mean(), wrap)
    assert ["different counts" in each for each in run.warnings] == [True]
    assert train(Net, plain_loss, wrap).warnings == []


def _bert_config(transformers):
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertConfig(vocab_size=32, **sizes, **dropouts)


def _ids(index):
    return torch.randint(1, 32, (4, 6), generator=torch.Generator().manual_seed(index)).cuda()


def test_masked_language_model_with_a_chunk_that_has_no_labels():
    transformers = pytest.importorskip("transformers")

    def loss(model, index):
        targets = torch.full((4, 6), -100).cuda()
        targets[0, :3], targets[3, :index] = 5, 7
        inputs = transformers.BatchEncoding({"input_ids": _ids(index), "labels": targets})
        with torch.no_grad():
            evaluated = model.eval()(**inputs, output_hidden_states=True)
        assert isinstance(evaluated, transformers.modeling_outputs.MaskedLMOutput)
        return model.train()(**inputs).loss, evaluated.loss, evaluated.logits, evaluated.hidden_states

    split_right(lambda: transformers.BertForMaskedLM(_bert_config(transformers)), loss)


def test_language_models_cache_is_joined_and_generate_is_not_split():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=2, n_head=2, eos_token_id=0, bos_token_id=0
    )

    def loss(model, index):
        first = model.eval()(_ids(index), use_cache=True)
        second = model(_ids(index + 1)[:, :1], past_key_values=first.past_key_values)
        third = model(_ids(index + 2)[:, :1], past_key_values=second.past_key_values)
        return third.logits.square().mean(), model.generate(_ids(index), max_new_tokens=2, pad_token_id=0)

    split_right(lambda: transformers.GPT2LMHeadModel(config), loss, steps=2)
