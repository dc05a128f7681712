"""Read a GGUF checkpoint."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

from iron_serve.errors import StartupError
from iron_serve.weights.checkpoint import Checkpoint, Tensor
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
from iron_serve.weights.gguf_text import text_config, tokenizer_json


class _Reader(GGUFReader):
    """The stock reader makes two arrays of each string, which for Gemma's vocabulary takes 20 s and a gigabyte."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        data = self.data.data
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        end, items = orig_offs + 12, []
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                start = end + 8
                end = start + struct.unpack_from("<Q", data, end)[0]
                items.append(str(data[start:end], "utf-8", "replace"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, end)
            end, items = end + numbers.nbytes, numbers.tolist()
        return (
            end - orig_offs,
            [np.frombuffer(data[orig_offs:end], np.uint8), _Items(items)],
            [1],
            [GGUFValueType.ARRAY],
        )


class _Items(list[Any]):
    nbytes = 0  # the reader adds up its parts' sizes


def read_metadata(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise StartupError(
                f"{path} is not a GGUF file. Give a .gguf file, or the folder that holds a safetensors model"
            )
    try:
        reader = _Reader(path)
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise StartupError(f"{path} is truncated, damaged or too new ({error}). Download it again") from error
    if reader.byte_order != "I":
        raise StartupError(f"{path} is a big-endian GGUF file, which is not supported")
    metadata = {
        name: field.parts[-1] if field.types[0] == GGUFValueType.ARRAY else field.contents()
        for name, field in reader.fields.items()
    }
    return metadata, {
        t.name.removesuffix(".weight"): Tensor(path, t.data_offset, t.tensor_type, tuple(t.shape[::-1].tolist()))
        for t in reader.tensors
    }


def read_gguf(path: Path) -> Checkpoint:
    metadata, tensors = read_metadata(path)
    family = metadata["general.architecture"]
    if family not in ("gemma4", "llama"):
        raise unsupported(f"the architecture {family!r}")
    if metadata.get("split.count", 1) > 1:
        raise StartupError(f"{path} is one part of a split GGUF file. Join the parts with llama-gguf-split --merge")
    model = _model_config(family, {key.removeprefix(f"{family}."): value for key, value in metadata.items()}, tensors)
    tensors.setdefault("output", tensors["token_embd"])
    if family == "llama":
        for name, t in tensors.items():
            if name.endswith((".attn_q", ".attn_k")):
                tensors[name] = Tensor(path, t.offset, t.type, t.shape, model.attentions[0].head_size)
    return Checkpoint(model, text_config(metadata), tokenizer_json(metadata), tensors)


def _model_config(family: Any, keys: dict[str, Any], tensors: dict[str, Tensor]) -> ModelConfig:
    count, hidden, heads = keys["block_count"], keys["embedding_length"], keys["attention.head_count"]
    shared = keys.get("attention.shared_kv_layers", 0)
    if keys.get("expert_count"):
        raise unsupported(EXPERTS)
    if any(f"blk.{i}.attn_k" in tensors and f"blk.{i}.attn_v" not in tensors for i in range(count)):
        raise unsupported(KEYS_AS_VALUES)
    if any(name.endswith(".bias") for name in tensors):
        raise unsupported(BIASES)
    if (scaling := keys.get("rope.scaling.type", "none")) not in ("none", "linear"):
        raise unsupported(f"RoPE scaling of type {scaling!r}")

    def each_layer(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * count

    def attention(sliding: bool, kv_heads: int) -> Attention:
        suffix = "_swa" if sliding else ""
        size = keys.get(f"attention.key_length{suffix}", hidden // heads)
        frequencies = rope_frequencies(
            keys.get(f"rope.freq_base{suffix}", 1e4), keys.get(f"rope.dimension_count{suffix}", size)
        )
        if not sliding and "rope_freqs" in tensors:
            frequencies = frequencies / tensors["rope_freqs"].whole()
        if scaling == "linear":
            frequencies = frequencies / keys["rope.scaling.factor"]
        window = keys["attention.sliding_window"] if sliding else None
        return Attention(head_size=size, kv_heads=kv_heads, window=window, frequencies=tuple(frequencies))

    pattern = keys["attention.sliding_window_pattern"] if family == "gemma4" else [False] * count
    each = zip(pattern, each_layer(keys.get("attention.head_count_kv", heads)), strict=True)
    attentions, layers = stack_layers(
        [attention(*pair) for pair in each], each_layer(keys["feed_forward_length"]), shared
    )
    return ModelConfig(
        family=family,
        vocabulary=tensors["token_embd"].shape[0],
        hidden=hidden,
        heads=heads,
        context=keys["context_length"],
        epsilon=keys["attention.layer_norm_rms_epsilon"],
        attentions=attentions,
        layers=layers,
        per_layer_width=keys.get("embedding_length_per_layer_input") or None,
        soft_cap=keys.get("final_logit_softcapping") or None,
    )
