"""Each private name of torch's state dicts still exists, and means what `load_checkpoint` expects."""

import torch
from torch import nn

from ddpfix.torch_private import state_dicts


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1


def test_the_key_of_extra_state():
    assert list(WithExtraState().state_dict()) == [state_dicts.EXTRA_STATE]


def test_the_pickled_name_of_a_generator():
    assert f"{torch.Generator.__module__}.{torch.Generator.__name__}" == state_dicts.PICKLED_GENERATOR


def test_the_parts_of_a_pickled_module():
    module = nn.BatchNorm1d(2)
    module.child = nn.ReLU()
    tensors, children = state_dicts.pickled_module_parts(module.__reduce_ex__(2)[2])
    assert (list(tensors), children) == (list(module.state_dict()), {"child": module.child})
    assert state_dicts.pickled_module_parts((1, 2)) == ({}, {})


def test_weight_norm_is_told_from_other_parametrizations():
    parametrizations = nn.utils.parametrizations
    for apply, expected in (parametrizations.weight_norm, True), (parametrizations.spectral_norm, False):
        assert state_dicts.is_weight_norm(apply(nn.Linear(2, 2)).parametrizations.weight) is expected


def test_loading_sees_the_modules_version():
    class Versioned(nn.Module):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata.get("version")

    module = Versioned()
    module.load_state_dict(state_dicts.with_versions_of(module.state_dict(), {}))
    assert module.seen == 7


def test_loading_functions_include_the_methods_and_both_kinds_of_hook():
    def before(*arguments):
        pass

    def after(*arguments):
        pass

    module = nn.BatchNorm1d(2)
    module._register_load_state_dict_pre_hook(before)
    module.register_load_state_dict_post_hook(after)
    assert {before, after, nn.BatchNorm1d._load_from_state_dict} <= set(state_dicts.loading_functions(module))
