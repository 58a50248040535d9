"""Folders that `save_pretrained` wrote, in whichever layout this version of transformers uses."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import ddpfix

from .helpers import assert_holds, assert_refused, needs_safe_pickles, prefixed, save_safetensors

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.filterwarnings("error:ddpfix")
needs_version_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="4 fuses nothing")

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
IMAGES = SMALL | {"image_size": 8, "patch_size": 4}
TEXT = SMALL | {"vocab_size": 40}
DECODER = TEXT | {"num_key_value_heads": 2}
MARIAN = {"vocab_size": 40, "pad_token_id": 1, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
LLAVA = {
    "vision_config": IMAGES | {"model_type": "clip_vision_model"},
    "text_config": DECODER | {"model_type": "llama"},
}
SETTINGS = {
    "ViTForImageClassification": IMAGES,
    "ViTModel": IMAGES,
    "GPTNeoXForCausalLM": TEXT,
    # More than ten experts, whose names sort otherwise than their numbers.
    "MixtralForCausalLM": DECODER | {"num_local_experts": 11, "tie_word_embeddings": True},
    "MixtralModel": DECODER | {"num_local_experts": 11},
    "Qwen3MoeForCausalLM": DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "LlavaForConditionalGeneration": LLAVA,
    "MarianMTModel": MARIAN | {"decoder_start_token_id": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": TEXT,
}


def build(name, **changes):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SETTINGS[name] | changes))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def saved_in(folder, name, **changes):
    model = build(name, **changes)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
@pytest.mark.parametrize("name", SETTINGS)
def test_same_class(name, shard_size, tmp_path):
    source, model = build(name), build(name)
    source.save_pretrained(tmp_path, max_shard_size=shard_size)
    parameters = list(map(id, model.parameters()))
    loaded = ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(model, source.state_dict())
    assert (loaded.extra, loaded.missing) == ((), ())
    assert set(loaded.renamed.values()) <= set(model.state_dict())
    assert list(map(id, model.parameters())) == parameters


@needs_safe_pickles
@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "model.", "net."])
@pytest.mark.parametrize(
    "name", ["ViTForImageClassification", "MixtralForCausalLM", "LlavaForConditionalGeneration"]
)
def test_either_layout_in_a_training_checkpoint(name, prefix, tmp_path):
    source = saved_in(tmp_path, name)
    for weights in safetensors.load_file(tmp_path / "model.safetensors"), source.state_dict():
        torch.save({"epoch": 1, "state_dict": prefixed(prefix, weights)}, tmp_path / "last.ckpt")
        model = build(name)
        ddpfix.load_checkpoint(nn.DataParallel(model), tmp_path / "last.ckpt")
        assert_holds(model.cpu(), source.state_dict())


@pytest.mark.parametrize(
    ("base", "head", "new", "changes"),
    [
        ("ViTModel", "ViTForImageClassification", ("classifier.weight", "classifier.bias"), {}),
        ("MixtralModel", "MixtralForCausalLM", ("lm_head.weight",), {"tie_word_embeddings": False}),
    ],
)
def test_base_model_into_a_head_class_and_back(base, head, new, changes, tmp_path):
    source, model, back = saved_in(tmp_path / "base", base), build(head, **changes), build(base)
    assert ddpfix.load_checkpoint(ddpfix.prepare(model), tmp_path / "base", strict=False).missing == new
    model.save_pretrained(tmp_path / "head")
    loaded = ddpfix.load_checkpoint(back, tmp_path / "head", strict=False)
    assert set(loaded.extra) == set(new)
    assert_holds(back, source.state_dict() | {key: back.state_dict()[key] for key in loaded.missing})
    assert all(key.startswith("pooler.") for key in loaded.missing)


@pytest.mark.parametrize("name", ["MixtralModel", "MixtralForCausalLM"])
def test_backbone_in_the_users_own_class(name, tmp_path):
    source = saved_in(tmp_path, name)
    model = nn.ModuleDict({"out": nn.Linear(16, 2), "encoder": build("MixtralModel")})
    assert ddpfix.load_checkpoint(model, tmp_path, strict=False).missing == ("out.weight", "out.bias")
    assert_holds(model["encoder"], source.base_model.state_dict())
    model["twin"] = build("MixtralModel")
    assert_refused(model, tmp_path, "encoder, twin", strict=False)


@pytest.mark.parametrize("other", ["BertForMaskedLM", "convolutions"])
def test_one_of_two_networks_loads_and_the_other_is_named(other, tmp_path):
    """BERT has some of the keys that ViT has on disk."""
    source = saved_in(tmp_path, "ViTModel")
    first = build(other) if other in SETTINGS else nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1))
    model = nn.ModuleDict({"first": first, "image": build("ViTModel"), "out": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="backbone.*: first"):
        ddpfix.load_checkpoint(model, tmp_path, strict=False)
    assert_holds(model["image"], source.state_dict())


def test_base_model_that_is_compiled(tmp_path):
    source, model = saved_in(tmp_path, "ViTForImageClassification"), build("ViTForImageClassification")
    base = model.vit
    model.vit = torch.compile(base, backend="eager")
    ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(base, source.vit.state_dict())


def test_language_model_into_a_classifier_is_quiet_unless_layers_are_missing(tmp_path):
    saved_in(tmp_path, "BertForMaskedLM")
    assert (
        len(ddpfix.load_checkpoint(build("BertForSequenceClassification"), tmp_path, strict=False).missing)
        == 4
    )
    deeper = build("BertForSequenceClassification", num_hidden_layers=3)
    before = {key: value.clone() for key, value in deeper.state_dict().items()}
    with pytest.raises(UserWarning, match=r"lacks 16 keys .* backbone.*bert.encoder.layer.2"):
        ddpfix.load_checkpoint(deeper, tmp_path, strict=False)
    assert_holds(deeper, before)


@needs_version_5
@pytest.mark.parametrize(
    ("dropped", "cause"),
    [("experts.3.w1.", "cannot make"), ("experts.3.", "shape is wrong"), (".w3.", "cannot make")],
)
def test_experts_that_are_incomplete(dropped, cause, tmp_path):
    saved_in(tmp_path / "whole", "MixtralForCausalLM")
    weights = safetensors.load_file(tmp_path / "whole" / "model.safetensors")
    save_safetensors({key: value for key, value in weights.items() if dropped not in key}, tmp_path / "part")
    assert_refused(build("MixtralForCausalLM"), tmp_path / "part", cause, strict=False)
    assert_refused(build("MixtralModel"), tmp_path / "part", cause)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPTNeoXForCausalLM"])
def test_resized_vocabulary(name, tmp_path):
    source, model = build(name), build(name)
    source.resize_token_embeddings(43, mean_resizing=False)
    source.save_pretrained(tmp_path)
    assert_refused(model, tmp_path, r"resized.*model.resize_token_embeddings\(43\)", strict=False)
    model.resize_token_embeddings(43, mean_resizing=False)
    ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(model, source.state_dict())
    with pytest.raises(ValueError, match="Check the model's configuration"):
        ddpfix.load_checkpoint(build(name, hidden_size=8), tmp_path)


def test_new_head_of_a_users_pretrained_class(tmp_path):
    class Tagger(transformers.BertPreTrainedModel):
        def __init__(self, labels):
            super().__init__(transformers.BertConfig(**TEXT))
            self.encoder, self.head = transformers.BertModel(self.config), nn.Linear(16, labels)
            self.post_init()

    Tagger(2).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="as a new head") as caught:
        assert len(ddpfix.load_checkpoint(Tagger(5), tmp_path, strict=False).missing) == 2
    assert len(caught) == 1


@needs_version_5
def test_transformers_whose_conversion_has_moved(tmp_path, monkeypatch):
    source, model = saved_in(tmp_path, "BertForMaskedLM"), build("BertForMaskedLM")
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.warns(UserWarning, match="this version of transformers"):
        ddpfix.load_checkpoint(model, tmp_path)
    assert_holds(model, source.state_dict())


def test_peft_adapter(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))

    def base():
        model = build("BertForSequenceClassification")
        ddpfix.load_checkpoint(model, tmp_path / "base")
        return model

    source = adapted(saved_in(tmp_path / "base", "BertForSequenceClassification")).eval()
    folder, ids = tmp_path / "adapter", torch.tensor([[1, 2, 3]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source.save_pretrained(folder)
    (tmp_path / "renamed").write_bytes((folder / "adapter_model.safetensors").read_bytes())
    plain, with_adapter = base(), adapted(base())
    for model in plain, with_adapter:
        for path in folder, tmp_path / "renamed":
            assert_refused(model, path, "PEFT adapter.*\n.*from_pretrained.*load_adapter", strict=False)
    with_adapter.load_adapter(folder, "default")
    for model in peft.PeftModel.from_pretrained(plain, folder), with_adapter:
        torch.testing.assert_close(model.eval()(ids).logits, source(ids).logits)


@pytest.mark.long
def test_the_sweeps_command():
    pytest.importorskip("transformers", minversion="5.27")
    command = [sys.executable, "-m", "sweeps.checkpoints", "gpt2", "mixtral", "vit"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "1 right \n" in output and "2 right, with keys converted" in output


def test_bare_model_with_a_new_projection_loads_with_a_warning(tmp_path):
    def clip(size):
        config = transformers.CLIPConfig(text_config=TEXT, vision_config=IMAGES, projection_dim=size)
        return transformers.CLIPModel(config)

    source, model = clip(8), clip(4)
    source.save_pretrained(tmp_path)
    assert_refused(model, tmp_path, "Check the model's configuration")
    with pytest.warns(UserWarning, match="another shape for .*projection"):
        loaded = ddpfix.load_checkpoint(model, tmp_path, strict=False)
    assert set(loaded.missing) == {"visual_projection.weight", "text_projection.weight"}
    assert_holds(model.text_model, source.text_model.state_dict())
