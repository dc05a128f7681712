"""Write the tiny models as GGUF, naming the tensors by the gguf package's own table."""

import gguf
import numpy as np

from tests.support import tiny

Type = gguf.GGMLQuantizationType


def write_gguf(path, model, kind=Type.F32, tensors=None, architecture=None, edit=lambda writer: None):
    c, gemma = tiny.CONFIGS[model], model != "llama"
    writer = gguf.GGUFWriter(path, architecture or ("gemma4" if gemma else "llama"))
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_context_length(c["max_position_embeddings"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    (_gemma_keys if gemma else _llama_keys)(writer, c)
    vocabulary = tiny.vocabulary()
    add_tokenizer(writer, vocabulary, set(tiny.CONTROLS.values()), None, tiny.TEMPLATE)
    edit(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4 if gemma else gguf.MODEL_ARCH.LLAMA, c["num_hidden_layers"])
    for name, values in (tensors or tiny.weights(model)).items():
        values, stored = values.astype(np.float32), kind if values.ndim == 2 else Type.F32
        if not gemma and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, c["head_dim"] // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(
            names.get_name(name.removesuffix(".weight")) + ".weight", gguf.quantize(values, stored), raw_dtype=stored
        )
    return finish(writer, path)


def add_tokenizer(writer, tokens, controls, merges, template):
    """As llama.cpp files them. With no merges it is a SentencePiece vocabulary."""
    types = gguf.TokenType
    visible = {token for token in controls if "channel" in token or "tool_" in token or '"' in token}
    writer.add_tokenizer_model("gemma4" if merges else "llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(
        [types.USER_DEFINED if t in visible else types.CONTROL if t in controls else types.NORMAL for t in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges or []])
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gemma_keys(writer, c):
    width = c["intermediate_size"]
    writer.add_feed_forward_length([width] * 6 + [2 * width] * 3 if c.get("use_double_wide_mlp") else width)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_key_length(c["global_head_dim"])
    writer.add_key_length_swa(c["head_dim"])
    writer.add_final_logit_softcapping(30.0)
    writer.add_sliding_window(c["sliding_window"])
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in c["layer_types"]])
    writer.add_shared_kv_layers(c["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(c["hidden_size_per_layer_input"])
    writer.add_tensor("rope_freqs.weight", np.float32([1] * 16 + [1e30] * 48))


def _llama_keys(writer, c):
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_rope_freq_base(c["rope_theta"])
    writer.add_key_length(c["head_dim"])
    wavelengths = 2 * np.pi * c["rope_theta"] ** (np.arange(16) / 16)
    smooth = np.clip((128 / wavelengths - 1) / 3, 0, 1)
    writer.add_tensor("rope_freqs.weight", np.float32(1 / (smooth + (1 - smooth) / 8)))
