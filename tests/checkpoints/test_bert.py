"""Weights cross between pytorch-pretrained-bert and transformers."""

import os
import subprocess
import sys

import pytest
import torch

import ddpfix

from .helpers import assert_holds, needs_safe_pickles, save_archive

legacy = pytest.importorskip("pytorch_pretrained_bert")
transformers = pytest.importorskip("transformers")

IDS = torch.tensor([[1, 5, 9, 2]])
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def randomized(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def legacy_bert(kind, **options):
    return randomized(kind(legacy.BertConfig(32, **SIZES), **options))


def current_bert(kind):
    return randomized(kind(transformers.BertConfig(vocab_size=32, **SIZES)))


@needs_safe_pickles
def test_legacy_archive_into_transformers(tmp_path):
    source, model = legacy_bert(legacy.BertForMaskedLM), current_bert(transformers.BertForMaskedLM)
    weights = {
        "module." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in source.state_dict().items()
    }
    save_archive(weights, tmp_path / "bert.tar.gz")
    loaded = ddpfix.load_checkpoint(model, tmp_path / "bert.tar.gz")
    torch.testing.assert_close(model(IDS).logits, source(IDS))
    assert loaded.extra == ("module.bert.pooler.dense.weight", "module.bert.pooler.dense.bias")


def test_sharded_transformers_folder_into_legacy_models(tmp_path):
    source = current_bert(transformers.BertForPreTraining)
    source.save_pretrained(tmp_path, max_shard_size="8KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    masked, base = legacy_bert(legacy.BertForMaskedLM), legacy_bert(legacy.BertModel)
    ddpfix.load_checkpoint(masked, tmp_path)
    ddpfix.load_checkpoint(base, tmp_path)
    torch.testing.assert_close(masked(IDS), source(IDS).prediction_logits)
    assert_holds(base, source.bert.state_dict())


def test_base_model_into_a_classifier(tmp_path):
    source = current_bert(transformers.BertModel)
    source.save_pretrained(tmp_path)
    model = legacy_bert(legacy.BertForSequenceClassification, num_labels=4)
    loaded = ddpfix.load_checkpoint(model, tmp_path, strict=False)
    assert loaded.missing == ("classifier.weight", "classifier.bias")
    assert_holds(model.bert, source.state_dict())


def test_ties_that_safetensors_noted(tmp_path):
    source, model = current_bert(transformers.BertForPreTraining), legacy_bert(legacy.BertForMaskedLM)
    pytest.importorskip("safetensors.torch").save_model(source, str(tmp_path / "weights"))
    ddpfix.load_checkpoint(model, tmp_path / "weights")
    torch.testing.assert_close(model(IDS), source(IDS).prediction_logits)


@pytest.mark.long
def test_published_weights_give_the_same_logits_in_both_libraries():
    # In a process of its own, because this one was told to stay offline.
    download = (
        "from huggingface_hub import snapshot_download as get;"
        "print(get('google-bert/bert-base-uncased', allow_patterns=['*.json', '*.txt', 'model.safetensors']))"
    )
    online = {**os.environ, "HF_HUB_OFFLINE": "0"}
    folder = subprocess.check_output([sys.executable, "-c", download], env=online, text=True).strip()
    old = legacy.BertForMaskedLM(legacy.BertConfig.from_json_file(f"{folder}/config.json")).eval()
    new = transformers.BertForMaskedLM(transformers.BertConfig.from_pretrained(folder)).eval()
    for model in old, new:
        loaded = ddpfix.load_checkpoint(model, folder)
        assert loaded.renamed["bert.embeddings.LayerNorm.gamma"] == "bert.embeddings.LayerNorm.weight"

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("the capital of france is [MASK].", return_tensors="pt").input_ids
    with torch.no_grad():
        logits = old(ids)
        torch.testing.assert_close(logits, new(ids).logits, rtol=0, atol=1e-3)
    probability, word = logits[ids == tokenizer.mask_token_id][0].softmax(0).max(0)
    assert tokenizer.decode([word]) == "paris"
    assert probability.item() == pytest.approx(0.417, abs=1e-3)
