"""Which saved tensor goes where, and when none does."""

import fractions
import warnings

import pytest
import torch
from torch import nn

import ddpfix

from .helpers import Net, assert_holds, assert_refused, needs_safe_pickles, prefixed, save_safetensors


@pytest.fixture
def saved(tmp_path):
    def save(weights):
        save_safetensors({key: value.clone() for key, value in weights.items()}, tmp_path / "weights")
        return tmp_path / "weights"

    return save


@pytest.mark.parametrize(
    "prefix",
    ["module.", "_orig_mod.", "module._orig_mod.module.", "bert.", "module.bert._orig_mod.", "model."],
)
def test_prefixes_are_removed(prefix, saved):
    weights, model = Net().state_dict(), Net()
    loaded = ddpfix.load_checkpoint(model, saved(prefixed(prefix, weights)))
    assert_holds(model, weights)
    assert loaded.renamed == {prefix + key: key for key in weights}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: nn.ModuleDict({"bert": net}), "prepare"])
def test_model_that_is_wrapped(wrap, prefix, saved):
    weights, model = Net().state_dict(), Net()
    wrapped = ddpfix.prepare(model) if wrap == "prepare" else wrap(model)
    parameters = list(map(id, model.parameters()))
    ddpfix.load_checkpoint(wrapped, saved(prefixed(prefix, weights)))
    assert_holds(model.cpu(), weights)
    assert list(map(id, model.parameters())) == parameters


@pytest.mark.parametrize("prefix", ["", "module.", "module.module."])
def test_real_child_named_module(prefix, saved):
    def build():
        outer = nn.Linear(2, 2)
        outer.module = nn.Linear(2, 2)
        return outer

    weights, model = build().state_dict(), build()
    ddpfix.load_checkpoint(model, saved(prefixed(prefix, weights)))
    assert_holds(model, weights)


def test_gamma_and_beta_are_renamed_for_layer_norm_only(saved):
    def build():
        net = Net()
        net.gamma = nn.Parameter(torch.randn(4))
        net.beta_gate = nn.Linear(4, 4)
        return net

    weights, model = build().state_dict(), build()
    old_names = {"norm.weight": "norm.gamma", "norm.bias": "norm.beta"}
    loaded = ddpfix.load_checkpoint(model, saved({old_names.get(k, k): v for k, v in weights.items()}))
    assert_holds(model, weights)
    assert loaded.renamed == {"norm.gamma": "norm.weight", "norm.beta": "norm.bias"}
    weights["head.beta"] = weights.pop("head.bias")
    assert_refused(build(), saved(weights), "missing .* head.bias")


def tied():
    net = Net(labels=10)
    net.head.weight = net.embed.weight
    return net


@pytest.mark.parametrize("dropped", ["head.weight", "embed.weight"])
def test_tied_weights_stored_once(dropped, saved):
    weights, model = tied().state_dict(), tied()
    path = saved({key: value for key, value in weights.items() if key != dropped})
    assert ddpfix.load_checkpoint(model, path).missing == ()
    assert_holds(model, weights)
    assert model.head.weight is model.embed.weight
    assert_refused(Net(labels=10), path, f"missing .* {dropped}")


def test_untied_weights_do_not_go_into_a_tied_model(saved):
    assert_refused(tied(), saved(Net(labels=10).state_dict()), "ties them")


def test_position_ids_on_either_side(saved):
    old, new = Net(), Net()
    old.register_buffer("position_ids", torch.arange(5))
    assert ddpfix.load_checkpoint(new, saved(old.state_dict())).extra == ("position_ids",)
    assert ddpfix.load_checkpoint(old, saved(Net().state_dict())).missing == ()
    ddpfix.load_checkpoint(old, saved({**new.state_dict(), "position_ids": torch.arange(9)}))
    assert_holds(old, {**new.state_dict(), "position_ids": torch.arange(5)})


def test_new_head(saved):
    weights, model = Net().state_dict(), Net(labels=7)
    expected = {**weights, **prefixed("head.", Net(labels=7).head.state_dict())}
    model.head.load_state_dict({"weight": expected["head.weight"], "bias": expected["head.bias"]})
    assert_refused(model, saved(weights), r"head.weight: \(3, 4\) in the file, \(7, 4\)")
    with pytest.warns(UserWarning, match="another shape for head.weight"):
        loaded = ddpfix.load_checkpoint(model, saved(weights), strict=False)
    assert_holds(model, expected)
    assert set(loaded.missing) == set(loaded.extra) == {"head.weight", "head.bias"}


def layers(count, head="head"):
    blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))
    return nn.ModuleDict({"stem": nn.Linear(2, 8), "blocks": blocks, head: nn.Linear(8, 2)})


def load_quietly(model, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return ddpfix.load_checkpoint(model, path, **options)


@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel, lambda net: nn.ModuleDict({"net": net})])
@pytest.mark.parametrize("lacking", ["stem.", "blocks.3.", "blocks.", ("blocks.", "head.")])
def test_backbone_that_stays_random_is_named(lacking, wrap, saved):
    path = saved({key: value for key, value in layers(4).state_dict().items() if not key.startswith(lacking)})
    assert_refused(wrap(layers(4)), path, "in the backbone. Check the model's class and configuration.\nThe")
    with pytest.warns(UserWarning, match="backbone") as caught:
        ddpfix.load_checkpoint(wrap(layers(4)), path, strict=False)
    assert caught[0].filename == __file__


def test_backbone_after_the_only_part_that_loads_is_named(saved):
    path = saved(nn.ModuleDict({"old": layers(2), "fc": nn.Linear(8, 100)}).state_dict())
    model = nn.ModuleDict({"fc": nn.Linear(8, 100), "trunk": nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 8))})
    with pytest.warns(UserWarning, match="backbone.*trunk.0.weight"):
        ddpfix.load_checkpoint(model, path, strict=False)


def test_renamed_head_stays_new_without_a_warning(saved):
    path, model = saved(layers(2).state_dict()), layers(2, head="new_head")
    assert_refused(model, path, "strict=False")
    assert load_quietly(model, path, strict=False).missing == ("new_head.weight", "new_head.bias")


@pytest.mark.parametrize("prefix", ["", "module.", "backbone.", "net.trunk._orig_mod."])
def test_backbone_under_another_name(prefix, saved):
    weights = layers(2).state_dict()
    path, bare = saved(prefixed(prefix, weights)), layers(2)
    model = nn.ModuleDict({"other": layers(1), "encoder": layers(2), "out": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="backbone.*other.stem.weight"):
        loaded = ddpfix.load_checkpoint(model, path, strict=False)
    assert_holds(model["encoder"], weights)
    assert loaded.renamed == {prefix + key: f"encoder.{key}" for key in weights}
    del model["other"]
    assert load_quietly(model, path, strict=False).missing == ("out.weight", "out.bias")
    load_quietly(bare, path)
    assert_holds(bare, weights)


def test_average_under_a_prefix_of_its_own_is_not_taken(saved):
    weights, model = Net().state_dict(), Net()
    average = prefixed("ema.module.", Net().state_dict())
    assert_refused(model, saved(average), "none of its keys")
    ddpfix.load_checkpoint(model, saved(average | prefixed("net.", weights)))
    assert_holds(model, weights)


def test_two_children_that_both_fit(saved):
    weights, model = Net().state_dict(), nn.ModuleDict({"student": Net(), "teacher": Net()})
    assert_refused(model, saved(weights), r"student, teacher.\n.*get_submodule\('student'\)", strict=False)
    ddpfix.load_checkpoint(model.get_submodule("student"), saved(weights))
    assert_holds(model["student"], weights)

    model["teacher"] = Net(words=11)
    with pytest.warns(UserWarning, match="teacher.embed.weight"):
        assert "embed.weight" in ddpfix.load_checkpoint(model, saved(weights), strict=False).renamed
    model["teacher"] = model["student"]
    assert ddpfix.load_checkpoint(model, saved(weights)).missing == ()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("order", [1, -1])
def test_weight_norm_in_either_form(order, saved):
    forms = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm][::order]
    source, model = (nn.Sequential(form(nn.Conv1d(2, 3, 2)), form(nn.Linear(4, 2), "bias")) for form in forms)
    loaded = ddpfix.load_checkpoint(model, saved(prefixed("module.", source.state_dict())))
    batch = torch.randn(1, 2, 5)
    torch.testing.assert_close(model(batch), source(batch))
    assert loaded.extra == ()


def test_embedding_of_another_size(saved):
    assert_refused(Net(words=11), saved(Net().state_dict()), "Build embed with num_embeddings=10")


def test_another_model_is_refused_even_when_not_strict(saved):
    assert_refused(Net(), saved(Net(words=11).state_dict()), "embed.weight", strict=False)
    assert_refused(Net(), saved(nn.Linear(2, 2).state_dict()), "none of its keys", strict=False)
    quantized = {**Net().state_dict(), "head.weight": torch.ones(3, 4, dtype=torch.int8)}
    assert_refused(Net(), saved(quantized), "torch.int8", strict=False)


def test_model_keeps_its_dtype_and_device(saved, two_gpus):
    weights, model = Net().half().state_dict(), Net().to("cuda:1")
    ddpfix.load_checkpoint(model, saved(weights))
    assert_holds(model, {key: value.float().to("cuda:1") for key, value in weights.items()})


def test_lazy_and_meta_models(saved):
    weights, lazy = nn.Linear(3, 2).state_dict(), nn.LazyLinear(2)
    ddpfix.load_checkpoint(lazy, saved(weights))
    assert_holds(lazy, weights)
    with pytest.raises(ValueError, match="meta device"):
        ddpfix.load_checkpoint(nn.Linear(3, 2, device="meta"), saved(weights))


@needs_safe_pickles
def test_failure_in_the_models_own_loading_code_is_undone(tmp_path):
    class Versioned(nn.Module):
        version = 1

        def get_extra_state(self):
            return {"version": self.version}

        def set_extra_state(self, state):
            self.version = state["version"]
            if self.version > 2:
                raise NotImplementedError("too new")

    source, model = nn.Sequential(Net(), Versioned()), nn.Sequential(Net(), Versioned())
    before = {key: value.clone() for key, value in model[0].state_dict().items()}
    source[1].version = 3
    torch.save(source.state_dict(), tmp_path / "weights")
    with pytest.raises(NotImplementedError):
        ddpfix.load_checkpoint(model, tmp_path / "weights")
    assert_holds(model[0], before)
    assert model[1].version == 1

    source[1].version = fractions.Fraction(2)
    torch.save(source.state_dict(), tmp_path / "weights")
    with pytest.raises(ValueError, match="_extra_state holds objects"):
        ddpfix.load_checkpoint(model, tmp_path / "weights")

    source[1].version = 2
    torch.save(source.state_dict(), tmp_path / "weights")
    ddpfix.load_checkpoint(model, tmp_path / "weights")
    assert_holds(model[0], source[0].state_dict())
    assert model[1].version == 2


def test_8_bit_floats_are_not_loaded_without_their_scales(saved):
    source, model = nn.Sequential(nn.Linear(4, 3)), nn.Sequential(nn.Linear(4, 3))
    weights, scale = source.state_dict(), torch.tensor(0.25)
    weights["0.weight"] = (weights["0.weight"] / scale).to(torch.float8_e4m3fn)
    assert_refused(model, saved(weights | {"0.weight_scale": scale}), "0.weight_scale.*\n.*Multiply")
    weights["0.weight"] = weights["0.weight"].float() * scale
    ddpfix.load_checkpoint(model, saved(weights))
    torch.testing.assert_close(model[0].weight, source[0].weight, rtol=0.07, atol=1e-3)
