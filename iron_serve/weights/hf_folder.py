"""Read a folder of Hugging Face files: safetensors, configs, tokenizer and chat template."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from iron_serve.errors import StartupError
from iron_serve.weights.checkpoint import Checkpoint, Tensor
from iron_serve.weights.config import SamplingDefaults, TextConfig
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.safetensors_file import SafetensorsFile

INDEX = "model.safetensors.index.json"
FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", INDEX, "model*.safetensors"),
)

_NAME = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?")
_LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
GEMMA4_NAMES = _LLAMA_NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}


def read_folder(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    model = model_config(config)
    names = GEMMA4_NAMES if model.family == "gemma4" else _LLAMA_NAMES
    shards = (
        set(read_json(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else {"model.safetensors"}
    )
    tensors = {
        name: tensor for shard in sorted(shards) for name, tensor in shard_tensors(folder / shard, names).items()
    }
    if (config.get("text_config", {}) | config).get("tie_word_embeddings", model.family == "gemma4"):
        tensors["output"] = tensors["token_embd"]
    return Checkpoint(model, *read_text_files(folder, config), tensors)


def read_text_files(folder: Path, config: dict[str, Any]) -> tuple[TextConfig, str]:
    """Return the text settings and the tokenizer's JSON."""
    tokenizer_json = _text(folder / "tokenizer.json")
    return _text_config(folder, config, tokenizer_json), tokenizer_json


def shard_tensors(path: Path, names: dict[str, str]) -> dict[str, Tensor]:
    file, tensors = SafetensorsFile(path), {}
    for name in file.entries:
        if (match := _NAME.fullmatch(name)) and match[2] in names:
            tensors[(f"blk.{match[1]}." if match[1] else "") + names[match[2]]] = file.tensor(name)
    return tensors


def _text_config(folder: Path, config: dict[str, Any], tokenizer_json: str) -> TextConfig:
    generation, settings, legacy = (
        read_json(path) if (path := folder / name).exists() else {}
        for name in ("generation_config.json", "tokenizer_config.json", "chat_template.json")
    )
    jinja = folder / "chat_template.jinja"
    template = _text(jinja) if jinja.exists() else (settings | legacy).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    bos, eos = (settings.get(key) or "" for key in ("bos_token", "eos_token"))
    bos, eos = (token["content"] if isinstance(token, dict) else token for token in (bos, eos))
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json).compile()
    except ValueError as error:
        raise StartupError(f"{folder / 'tokenizer.json'} is damaged: {error}") from error
    declared = (config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer.token_to_id(eos))
    stop_ids = {id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids]) if id_ is not None}
    bos_id = tokenizer.token_to_id(bos)
    return TextConfig(
        template=template,
        controls=tuple(token.content for token in tokenizer.added_tokens.values() if token.special),
        bos_token=bos,
        eos_token=eos,
        first_id=bos_id if tokenizer.encode("").ids[:1] == [bos_id] else None,
        stop_ids=frozenset(stop_ids),
        sampling=SamplingDefaults.model_validate(generation),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error
