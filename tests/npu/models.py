"""Random Gemma 4 models of the real width, five layers deep: every type of layer, and both kinds of attention."""

import math

import gguf
import numpy as np

from iron_serve.weights.hf_config import model_config
from tests.support import tiny
from tests.support.gguf_files import Type, add_tokenizer, finish

VOCABULARY = 1024
SLIDING = [True, False, True, True, False]
WIDTHS = {
    "e2b": {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "use_double_wide_mlp": True},
    "e4b": {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2},
}
NORMS = {"output_norm": 3.0, "post_attention_norm": 0.5, "post_ffw_norm": 0.25, "post_norm": 0.25}


def tolerance(layers, hardware=False):
    """Return how far the NPU's logits may be from the CPU's, as a relative L2 error.

    A product differs by 1.2%: bfp16 weights (1.0%), the CPU's int8 activations (0.55%) and bf16 (0.3%). Attention has
    four products, and multiplies the errors of two by the scores' spread of 2, which makes 3.8%; the MLP makes 2.4%.
    Their updates are 0.5 and 0.25 of the hidden state, so a layer adds 2%, independently of the others. That is the
    mean, and single positions reach 1.5 times it, so the bound is twice it. The hardware adds up to 7% a layer, by
    AMD's emulation of it.
    """
    return 2 * math.hypot(0.02, 0.07 * hardware) * math.sqrt(layers)


def config(size, sliding=SLIDING, shared=2):
    return model_config(
        {
            "model_type": "gemma4_text",
            "vocab_size": VOCABULARY,
            "num_hidden_layers": len(sliding),
            "num_kv_shared_layers": shared,
            "layer_types": ["sliding_attention" if kind else "full_attention" for kind in sliding],
            "num_attention_heads": 8,
            "head_dim": 256,
            "sliding_window": 512,
            "max_position_embeddings": 65536,
            "final_logit_softcapping": 30.0,
            **WIDTHS[size],
        }
    )


def write_model(path, model, types=lambda name: Type.Q4_0):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "gemma4")
    writer.add_block_count(len(model.layers))
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length([layer.mlp_width for layer in model.layers])
    writer.add_head_count(8)
    writer.add_head_count_kv(model.attentions[0].kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_key_length(512)
    writer.add_key_length_swa(256)
    writer.add_final_logit_softcapping(30.0)
    writer.add_sliding_window(512)
    writer.add_sliding_window_pattern([bool(model.attentions[layer.kind].window) for layer in model.layers])
    writer.add_shared_kv_layers(sum(layer.kv_layer != index for index, layer in enumerate(model.layers)))
    writer.add_embedding_length_per_layer_input(256)
    words = [*tiny.vocabulary(), *(f"▁w{i}" for i in range(500, VOCABULARY))]
    add_tokenizer(writer, words, set(tiny.CONTROLS.values()), None, tiny.TEMPLATE)
    writer.add_tensor("rope_freqs.weight", np.float32([1] * 64 + [1e30] * 192))
    for name, shape in [*model.table_shapes().items(), *model.weight_shapes()]:
        part = name.rpartition(".")[2]
        if len(shape) == 2:
            writer.add_tensor(f"{name}.weight", _matrix(rng, shape, types(name)), raw_dtype=types(name))
        else:
            # Scores get a spread of 2, so that a few keys matter and a misplaced one shows.
            typical = 2 * shape[0] ** -0.5 if part == "attn_k_norm" else NORMS.get(part, 1.0)
            writer.add_tensor(f"{name}.weight", np.float32(typical * rng.uniform(0.8, 1.2, shape)))
    return finish(writer, path)


def _matrix(rng, shape, kind):
    if kind is not Type.Q4_0:
        return gguf.quantize(rng.standard_normal(shape, np.float32) * shape[1] ** -0.5, kind)
    blocks = np.frombuffer(bytearray(rng.bytes(shape[0] * shape[1] // 32 * 18)), np.uint8).reshape(-1, 18)
    scales = np.float16(np.outer([-1, 1], np.linspace(0.75, 1.25, 128)).ravel() / (4.61 * shape[1] ** 0.5))
    blocks.view(np.float16)[:, 0] = scales[blocks[:, 0]]
    return blocks.reshape(shape[0], -1)
