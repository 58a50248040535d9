"""Each example ends at the one-device weights: with ddpfix, and with the fix that ddpfix prints."""

import atexit
import importlib
import os
from pathlib import Path

import pytest
import torch

import ddpfix
from ddpfix.simulator import count_work

from ..integrations.processes import in_one_process, on_ranks
from ..oracle import assert_same_weights, weights_of
from .scripts import edited, load, path_of, run

WITHOUT_DDP = {
    "accelerate_classifier": [],
    "everything_on_gpu_0": [("DistributedDataParallel(model, device_ids=[rank])", "model")],
    "parameter_outside_forward": [
        ("DistributedDataParallel(model, find_unused_parameters=True)", "model"),
        ("model.module.centres", "model.centres"),
    ],
}


def one_device_weights(name):
    """The same script with one GPU and no ddpfix, where DataParallel calls the model as it is."""
    path = path_of(name)

    def train():
        if WITHOUT_DDP.get(name):
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        return weights_of(run(path, WITHOUT_DDP.get(name, ()), stock=True))

    return in_one_process(train, gpu_count=1)[0]


def trained(name, edits=(), *, stock=False, first=lambda: None):
    """(weights, findings by name) from each process, after a check that all GPUs did work."""
    path, gpu_count = path_of(name), 4 if name == "punctuation_tagger" else 2

    def train():
        first()
        with count_work() as work:
            model = run(path, edits, stock=stock)
        # Freeing stock DDP now would join gloo's threads with the GIL held, which one may still need.
        atexit.register(id, model)
        findings = () if stock else ddpfix.report(model).findings
        return weights_of(model), {finding.name: finding for finding in findings}, set(work)

    results = on_ranks(train) if name in WITHOUT_DDP else in_one_process(train, gpu_count=gpu_count)
    assert set().union(*(devices for *_, devices in results)) == {f"cuda:{n}" for n in range(gpu_count)}
    return [result[:2] for result in results]


def check(name, fixes, edits, first=lambda: None):
    """`fixes` are the words of the report that `edits` carry out."""
    reference, results = one_device_weights(name), trained(name)
    for weights, _ in [*results, *trained(name, edits, stock=True, first=first)]:
        assert_same_weights(weights, reference)
    for finding, words in fixes.items():
        assert words in results[-1][1][finding].fix
    return results[-1][1]


def test_pooler_left_out():
    line = "        self.out = "
    findings = check(
        "accelerate_classifier",
        {"unused-parameter": "freeze"},
        [(line, f"        self.bert.pooler.dense.requires_grad_(False)\n{line}")],
    )
    assert findings["unused-parameter"].module == "bert.pooler.dense"


@pytest.mark.parametrize("name", ["legacy_bert", "punctuation_tagger"])
def test_dtype_probe(name):
    fix = "self.embeddings.word_embeddings.weight.dtype"

    def edit_the_library():
        """In this process's memory, not in its file."""
        package = importlib.import_module("pytorch_pretrained_bert")
        source = edited(Path(package.modeling.__file__).read_text(), [("next(self.parameters()).dtype", fix)])
        exec(source, vars(package.modeling))
        for each in ("BertConfig", "BertModel", "BertForMaskedLM"):
            setattr(package, each, getattr(package.modeling, each))

    findings = check(name, {"dtype-probe": fix}, [], edit_the_library)
    assert "next(self.parameters()).dtype" in findings["dtype-probe"].source


def test_submodule_through_a_global():
    findings = check(
        "trainer_masked_lm",
        {"captured-submodule": "use self.inner in place of the global `bert`"},
        [("bert.get_input_embeddings", "self.inner.get_input_embeddings")],
    )
    assert "bert.get_input_embeddings" in findings["captured-submodule"].source


def test_parameter_outside_forward():
    inside = "nn.functional.normalize(self.backbone(x))"
    findings = check(
        "parameter_outside_forward",
        {"used-outside-forward": "Move that use into forward"},
        [("model.module.centres(model(x))", "model(x)"), (inside, f"self.centres({inside})")],
    )
    assert findings["used-outside-forward"].parameters == ("centres.weight",)


def test_everything_on_gpu_0():
    set_device = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
    check(
        "everything_on_gpu_0",
        {"model-on-other-gpu": set_device, "batch-on-other-gpu": '"cuda", with no index'},
        [('device = torch.device("cuda:0")', f'import os; {set_device}; device = "cuda"')],
    )


def test_everything_on_gpu_0_with_the_line_before_ddp():
    wrap = "    model = DistributedDataParallel("
    edits = [(wrap, f"    model = ddpfix.prepare(model)\n{wrap}")]
    reference = one_device_weights("everything_on_gpu_0")
    for weights, _ in trained("everything_on_gpu_0", edits):
        assert_same_weights(weights, reference)


@pytest.mark.parametrize("cast", ["half", "bfloat16", "double"])
def test_legacy_bert_after_a_cast(cast):
    path = path_of("legacy_bert")

    def compare():
        example = load(path)
        vocabulary, alone = example.Vocabulary(), getattr(example.build(), cast)()
        model = getattr(ddpfix.prepare(example.build()), cast)()
        with count_work() as work:
            example.train(model, vocabulary)
            logits = example.predict(model, vocabulary)
        expected = example.predict(example.train(alone, vocabulary), vocabulary)
        return logits, expected, model.state_dict(), alone.state_dict(), set(work)

    ((logits, expected, weights, expected_weights, devices),) = in_one_process(compare)
    assert logits.dtype == getattr(torch, cast)
    assert devices == {"cuda:0", "cuda:1"}
    tolerance = 8 * torch.finfo(logits.dtype).eps
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(weights, expected_weights, atol=tolerance / 8, rtol=tolerance)
