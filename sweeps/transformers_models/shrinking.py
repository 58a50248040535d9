"""Makes a toy configuration from an architecture's default one, by rules on the names of its fields."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 120
WIDTH = 32
_HEADS = 4
_LAYERS = 2
_MOST_LAYERS = 4
_DEPTHS = re.compile(r"(num_hidden|num|n|(.*_)?(en|de)coder|[lrx]|n_\w+put|n_recurrent)_layers?|num_blocks")
_NOISE = re.compile(r".*(drop(?!_tokens)|jitter|noise).*|mask_(time|feature)_prob")
_TOKEN = re.compile(r".*_token_(id|index)")
# The first pattern that matches gives a field's largest value.
_CEILINGS = {
    r".*vocab(_size)?(_.*)?": VOCABULARY,
    r"(.*_)?(k|key_value|kv|key)_heads": 2,
    r"(.*_)?heads?": _HEADS,
    r".*qk_(rope|nope)_head_dim": 8,
    r".*qk_head_dim": 16,
    r"index(er)?_head_dim": 16,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*head_(dim|size)|d_(kv|head)|dim_head|kv_channels|rotary_dim": 8,
    r".*(intermediate|ffn_hidden|feed_forward)_size.*|.*ffn_dim|d_ff|dff|dim_ff|d_inner|hidden_dim": 48,
    r".*(hidden|embedding|emb|proj)_(size|dim).*|.*embed_dim": WIDTH,
    r"d_model|n_embd|dim|lru_width|projection_dim": WIDTH,
    r".*rank|.*state_size|mamba_d_state": 8,
    r".*(experts_per_tok.*|moe_k|moe_top_?k|top_k_experts)": 2,
    r"(.*_)?(num|n)_(routed_|local_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(mamba_)?chunk_size|attention_window|sliding_window(_size)?": 8,
    r"max_.*position.*|n_positions|n_ctx|max_seq_len|context_length": 64,
}


def shrunk(default: PreTrainedConfig, settings: Mapping[str, Any]) -> PreTrainedConfig:
    """`settings` win over the rules. A mapping under a nested configuration's name holds its settings."""
    values = vars(default)
    declared = {each.name: each.default for each in dataclasses.fields(default) if each.name in values}
    changes = {}
    for name, declared_value in declared.items():
        value = values[name]
        if isinstance(value, PreTrainedConfig):
            changes[name] = shrunk(value, settings.get(name, {}))
        # What is declared as None is derived from the other fields.
        elif declared_value is not None and (small := _small(name, value)) != value:
            changes[name] = small
    if "vocab_size" in declared:
        changes["vocab_size"] = VOCABULARY
    if "num_key_value_heads" in changes and values["num_key_value_heads"] == values.get(
        "num_attention_heads"
    ):
        changes["num_key_value_heads"] = min(values["num_key_value_heads"], _HEADS)
    changes |= _few_layers({name: values[name] for name in declared})
    changes |= {name: value for name, value in settings.items() if not _is_nested(changes.get(name))}
    return type(default)(**changes)


def _is_nested(value: Any) -> bool:
    return isinstance(value, PreTrainedConfig)


def _small(name: str, value: Any) -> Any:
    if type(value) is float and _NOISE.fullmatch(name):
        return 0.0
    if _TOKEN.fullmatch(name) and value is not None:
        token = value[0] if isinstance(value, list | tuple) else value
        if name.startswith(("pad", "bos", "eos", "decoder_start", "sep", "cls")):
            return token if token < 4 else 0 if name.startswith("pad") else 2
        return VOCABULARY - 1 - token % 16  # no batch holds these
    if type(value) is int:
        return min(value, next((top for key, top in _CEILINGS.items() if re.fullmatch(key, name)), value))
    return value


def _few_layers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps one layer of each kind that the default has, so that a hybrid stays a hybrid."""
    depths = {name: value for name, value in values.items() if _DEPTHS.fullmatch(name) and type(value) is int}
    depth = max(depths.values(), default=0)
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth > _MOST_LAYERS
    }
    kinds = [
        [str(each[layer]) for each in lists.values() if len(set(map(str, each))) < 4]
        for layer in range(depth)
    ]
    kept = [layer for layer in range(depth) if kinds[layer] not in kinds[:layer]][:_MOST_LAYERS]
    kept = kept if len(kept) >= _LAYERS else list(range(_LAYERS))
    return {
        **{name: min(value, len(kept)) for name, value in depths.items()},
        **{name: [value[layer] for layer in kept] for name, value in lists.items()},
    }
