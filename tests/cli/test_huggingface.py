import json

import pytest

from ddpfix.cli.huggingface import load_from_transformers

from .running import assert_one_message, needs_simulator, write

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {**ENCODER, "vocab_size": 40}
IMAGE = {**ENCODER, "image_size": 8, "patch_size": 4}
SEQUENCES = {
    "d_model": 16,
    **{
        f"{side}_{size}": 2
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    },
}
MODELS = {
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 40, "d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1},
    "ViTForImageClassification": IMAGE,
}
MORE_MODELS = {
    "BertForMultipleChoice": TEXT,
    "BertForPreTraining": TEXT,
    "BertForQuestionAnswering": TEXT,
    "BertForTokenClassification": TEXT,
    "ElectraForPreTraining": TEXT,
    "RobertaForSequenceClassification": {**TEXT, "num_labels": 1},
    "SegformerForSemanticSegmentation": {"depths": [1] * 4, "decoder_hidden_size": 8, "image_size": 64},
    "BartForSequenceClassification": {**SEQUENCES, "vocab_size": 40},
    "GPT2ForSequenceClassification": {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": TEXT,
    "MixtralForCausalLM": {**TEXT, "num_key_value_heads": 2, "num_local_experts": 2},
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGE},
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
    "Wav2Vec2ForCTC": {**TEXT, "conv_dim": [4] * 7},
    "WhisperForConditionalGeneration": {**SEQUENCES, "max_source_positions": 10},
}


@needs_simulator
@pytest.mark.parametrize(
    "name", [*MODELS, *(pytest.param(name, marks=pytest.mark.long) for name in MORE_MODELS)]
)
def test_makes_an_example_that_fits(command, tmp_path, name):
    config = getattr(transformers, name).config_class(**{**MODELS, **MORE_MODELS}[name], architectures=[name])
    config.save_pretrained(tmp_path / "saved")
    status, out, err = command("check", "--hf", "saved", "--format", "json")
    assert status != 2, err
    report = json.loads(out)
    assert status == bool(report["findings"])
    assert report["model"] == name
    assert report["ddp_evidence"]  # which only a backward pass gives


@pytest.mark.parametrize("name", [name for name in {**MODELS, **MORE_MODELS} if "For" in name])
def test_a_head_gets_labels(tmp_path, name):
    config = getattr(transformers, name).config_class(**{**MODELS, **MORE_MODELS}[name], architectures=[name])
    config.save_pretrained(tmp_path)
    model, batch = load_from_transformers(str(tmp_path))
    assert model(**batch).loss.isfinite()


def test_folders_that_cannot_be_checked(command, tmp_path):
    assert_one_message(*command("check", "--hf", "./absent"), "there is no folder")
    assert_one_message(*command("check", "--hf", "."), "no config.json")
    write(tmp_path / "broken/config.json", "{")
    assert_one_message(*command("check", "--hf", "broken"), "could not build broken")


def test_code_in_the_folder_is_not_run(command, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    write(tmp_path / "custom/config.json", json.dumps(config))
    write(tmp_path / "custom/homemade.py", f"open({str(tmp_path / 'marker')!r}, 'w')")
    assert_one_message(*command("check", "--hf", "custom"), "custom code")
    assert not (tmp_path / "marker").exists()
