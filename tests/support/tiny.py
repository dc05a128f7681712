"""Small random models. scripts/make_golden.py runs transformers on the same weights."""

import json
import zlib
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

GOLDEN = Path(__file__).parent.parent / "golden"
LENGTH, WINDOW = 300, 136
POSITIONS = [
    *range(4),
    *range(62, 66),
    *range(126, 140),
    *range(238, 242),
    *range(254, 258),
    *range(262, 266),
    298,
    299,
]


def _gemma(**geometry):
    """Two layers of each kind to choose a donor from. At the real depth, random weights amplify 1e-7 to 0.1."""
    return {
        "model_type": "gemma4_text",
        "vocab_size": 512,
        "vocab_size_per_layer_input": 512,
        "num_hidden_layers": 9,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 3,
        "num_attention_heads": 8,
        "head_dim": 64,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 32,
        "sliding_window": WINDOW,
        "max_position_embeddings": 1024,
        "final_logit_softcapping": 30.0,
        "rms_norm_eps": 1e-6,
        **geometry,
    }


CONFIGS = {
    "e2b": _gemma(hidden_size=96, intermediate_size=160, num_key_value_heads=1, use_double_wide_mlp=True),
    "e4b": _gemma(hidden_size=160, intermediate_size=224, num_key_value_heads=2),
    "llama": {
        "model_type": "llama",
        "vocab_size": 500,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
}
ASSISTANT = {  # a drafter for "e2b"
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 96,
    "use_ordered_embeddings": True,
    "num_centroids": 16,
    "centroid_intermediate_top_k": 3,
    "text_config": _gemma(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=1,
        num_hidden_layers=4,
        num_kv_shared_layers=4,
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        final_logit_softcapping=None,
    ),
}
TOKEN_ORDERING = np.random.RandomState(0).permutation(512)
CONTROLS = {
    0: "<pad>",
    1: "<eos>",
    2: "<bos>",
    3: "<unk>",
    50: "<|tool_response>",
    100: "<|channel>",
    101: "<channel|>",
    105: "<|turn>",
    106: "<turn|>",
}
TEMPLATE = (
    "{{ bos_token }}{% if enable_thinking %}think\n{% endif %}\n"
    "{% for m in messages %}\n<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}\n<|turn>model\n\n"
)


def tokens():
    return np.random.RandomState(0).randint(0, 500, LENGTH).tolist()


def draw(name, shape, mean, deviation, least, most):
    """RandomState's stream never changes, so a golden file holds only these statistics, not the weights."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, deviation, shape).clip(least, most)
    values.flat[zlib.crc32(name.encode()) % values.size], values.flat[-1] = most, least
    return values.astype(bfloat16)


def weights(model):
    with np.load(GOLDEN / f"{model}.npz") as golden:
        return {name: draw(name, *facts) for name, facts in json.loads(str(golden["statistics"])).items()}


def golden_logits(model):
    with np.load(GOLDEN / f"{model}.npz") as golden:
        return golden["logits"]


def vocabulary():
    """Gemma's control and byte tokens at their real ids, and words to fill the gaps."""
    return [
        CONTROLS.get(i) or (f"<0x{i - 238:02X}>" if 238 <= i < 494 else "▁" if i == 494 else f"▁w{i}")
        for i in range(500)
    ]


def write_tokenizer(folder):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": content, **flags} for i, content in CONTROLS.items()],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {
            "type": "BPE",
            "vocab": {t: i for i, t in enumerate(vocabulary())},
            "merges": [],
            "byte_fallback": True,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder / "tokenizer.json"


def write_folder(folder, model, config=None, tensors=None, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or weights(model)
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config or CONFIGS[model]))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_tokenizer(folder)
    return folder
