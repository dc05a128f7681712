"""Understand a Hugging Face config.json."""

import math
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from iron_serve.weights.config import (
    BIASES,
    EXPERTS,
    KEYS_AS_VALUES,
    Attention,
    ModelConfig,
    rope_frequencies,
    stack_layers,
    unsupported,
)

FAMILIES: dict[str, Any] = {"gemma4": "gemma4", "gemma4_text": "gemma4", "llama": "llama"}
ACTIVATIONS = {"gemma4": ("hidden_activation", "gelu_pytorch_tanh"), "llama": ("hidden_act", "silu")}
REFUSED_FLAGS = {
    "enable_moe_block": EXPERTS,
    "attention_k_eq_v": KEYS_AS_VALUES,
    "attention_bias": BIASES,
    "mlp_bias": BIASES,
    "rope_interleaved": "interleaved RoPE",
    "quantization_config": "a safetensors checkpoint with its own quantisation (use the GGUF or the bf16 one)",
}
COUNTS = (  # those that are computed with here; ModelConfig checks the rest
    *("num_hidden_layers", "num_kv_shared_layers", "num_attention_heads"),
    *("hidden_size", "intermediate_size", "head_dim", "global_head_dim"),
)
GEMMA4_ROPE: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def model_config(config: dict[str, Any]) -> ModelConfig:
    if config.get("model_type") not in FAMILIES:
        raise unsupported(f"the model type {config.get('model_type')!r}")
    family, c = FAMILIES[config["model_type"]], config | config.get("text_config", {})
    c |= TypeAdapter(dict[str, int | None]).validate_python({key: c[key] for key in COUNTS if key in c})
    _refuse_variants(family, c)
    count, shared = c["num_hidden_layers"], c.get("num_kv_shared_layers") or 0
    each = _gemma4_attentions(c) if family == "gemma4" else [_llama_attention(c)] * count
    doubled = shared if c.get("use_double_wide_mlp") else 0
    widths = [c["intermediate_size"]] * (count - doubled) + [2 * int(c["intermediate_size"])] * doubled
    attentions, layers = stack_layers(each, widths, shared)
    return ModelConfig(
        family=family,
        vocabulary=c["vocab_size"],
        hidden=c["hidden_size"],
        heads=c["num_attention_heads"],
        context=c["max_position_embeddings"],
        epsilon=c.get("rms_norm_eps", 1e-6),
        attentions=attentions,
        layers=layers,
        per_layer_width=(c.get("hidden_size_per_layer_input", 256) or None) if family == "gemma4" else None,
        soft_cap=c.get("final_logit_softcapping"),
    )


def _refuse_variants(family: str, c: dict[str, Any]) -> None:
    for flag, what in REFUSED_FLAGS.items():
        if c.get(flag):
            raise unsupported(what)
    key, usual = ACTIVATIONS[family]
    if c.get(key, usual) != usual:
        raise unsupported(f"the activation {c[key]!r}")
    if c.get("use_bidirectional_attention") == "all":
        raise unsupported("bidirectional attention over text")


def _gemma4_attentions(c: dict[str, Any]) -> list[Attention]:
    ropes, attentions = c.get("rope_parameters") or GEMMA4_ROPE, []
    overrides = {int(index): keys for index, keys in (c.get("per_layer_config") or {}).items()}
    for index, kind in enumerate(c["layer_types"]):
        sliding = kind == "sliding_attention"
        wide = {} if sliding or "per_layer_config" in c else {"head_dim": c.get("global_head_dim", 512)}
        own = c | wide | overrides.get(index, {})
        attentions.append(
            Attention(
                head_size=own["head_dim"],
                kv_heads=own["num_key_value_heads"],
                window=own["sliding_window"] if sliding else None,
                frequencies=_frequencies(ropes[kind], own["head_dim"]),
            )
        )
    return attentions


def _llama_attention(c: dict[str, Any]) -> Attention:
    heads = c["num_attention_heads"]
    size = c.get("head_dim") or c["hidden_size"] // heads
    rope = {"rope_theta": c.get("rope_theta", 1e4)} | (c.get("rope_parameters") or c.get("rope_scaling") or {})
    kv_heads = c.get("num_key_value_heads") or heads
    return Attention(head_size=size, kv_heads=kv_heads, window=None, frequencies=_frequencies(rope, size))


def _frequencies(rope: dict[str, Any], head_size: int) -> tuple[float, ...]:
    frequencies = rope_frequencies(rope["rope_theta"], head_size)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear" | "proportional":
            frequencies[int(rope.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
            frequencies /= rope.get("factor", 1)
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
            frequencies *= kept + (1 - kept) / rope["factor"]
        case other:
            raise unsupported(f"RoPE scaling of type {other!r}")
    return tuple(frequencies)
