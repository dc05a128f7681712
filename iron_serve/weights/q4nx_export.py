"""Write a checkpoint as a FastFlowLM model folder, with the tensors of the published ones."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from ml_dtypes import bfloat16
from tqdm import tqdm

from iron_serve.errors import StartupError
from iron_serve.home import drafted
from iron_serve.kernels.panels import BF16, PANEL
from iron_serve.weights import convert, q4nx_folder
from iron_serve.weights.checkpoint import Checkpoint, Tensor
from iron_serve.weights.config import GEMMA4_TEXT, ModelConfig
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.npu_geometry import GLOBAL_HEAD, HEADS, PER_LAYER, SLIDING_HEAD, WINDOW, geometry_of
from iron_serve.weights.q4nx import BLOCK_BYTES, BLOCK_INPUTS, Q4NX
from iron_serve.weights.q4nx_folder import is_dense, stored_name, table_factor

ITEM_BYTES = {"F32": 4, "BF16": 2, "I8": 1}  # in the file's order
ROPE = "rope_freqs.weight"

Pieces = Iterator[tuple[str, np.ndarray]]  # each continues the stored tensor of that name


def export(checkpoint: Checkpoint, folder: Path) -> None:
    texts = {
        "config.json": json.dumps(_config(checkpoint.model), indent=2),
        "tokenizer.json": checkpoint.tokenizer_json,
        "tokenizer_config.json": json.dumps({key: GEMMA4_TEXT[key] for key in ("bos_token", "eos_token")}),
        "chat_template.jinja": checkpoint.text.template or "",
    }
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StartupError(f"{folder} already exists. Name a new or empty folder")
    try:
        with drafted(folder) as draft:
            for name, text in texts.items():
                (draft / name).write_bytes(text.encode())
            with (draft / q4nx_folder.WEIGHTS).open("wb") as file, np.errstate(all="ignore"):
                _write(file, checkpoint)
            if folder.exists():
                folder.rmdir()
    except OSError as error:
        raise StartupError(f"cannot write {folder}: {error}") from error


def header(model: ModelConfig) -> dict[str, dict[str, Any]]:
    entries, end, order = {}, 0, list(ITEM_BYTES)
    for name, dtype, shape in sorted(_stored_tensors(model), key=lambda tensor: (order.index(tensor[1]), tensor[0])):
        start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    return entries


def serialised(entries: dict[str, dict[str, Any]]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _stored_tensors(model: ModelConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    yield ROPE, "BF16", (GLOBAL_HEAD // 2,)
    for name, (rows, width) in model.table_shapes().items():
        yield stored_name(name), "I8", (rows, width)
        yield f"{stored_name(name)}.scale", "F32", (rows, width // 32)
    # Layers that share KV carry k, v and k's norm too. Nothing reads them, so they are left zero.
    unshared = tuple(layer.model_copy(update={"kv_layer": index}) for index, layer in enumerate(model.layers))
    for name, shape in model.model_copy(update={"layers": unshared}).weight_shapes():
        stored = stored_name(name)
        if len(shape) == 1:
            yield stored, "BF16", shape
        elif is_dense(name):
            parts = _dense_parts(name, model)
            yield from ((part, "BF16", (shape[0] // PANEL // len(parts), shape[1], PANEL)) for part in parts)
            yield f"{stored}_prefill", "BF16", (shape[0] // 64, shape[1] // BLOCK_INPUTS, 64 * BLOCK_INPUTS)
        else:
            yield stored, "I8", (math.prod(shape) // (PANEL * BLOCK_INPUTS), BLOCK_BYTES)


def _dense_parts(name: str, model: ModelConfig) -> list[str]:
    suffixes = [f"_layer{index}" for index in range(len(model.layers))] if name == "per_layer_model_proj" else [""]
    return [stored_name(name) + suffix for suffix in suffixes]


def _write(file: BinaryIO, checkpoint: Checkpoint) -> None:
    entries = header(checkpoint.model)
    start = file.write(serialised(entries))
    size = max(entry["data_offsets"][1] for entry in entries.values())
    file.truncate(start + size)
    places = {name: start + entry["data_offsets"][0] for name, entry in entries.items()}
    with tqdm(desc="Converting", total=size, unit="B", unit_scale=True, delay=0.5) as progress:
        for name, piece in _pieces(checkpoint):
            file.seek(places[name])
            places[name] += file.write(piece.tobytes())
            progress.update(piece.nbytes)
        progress.update(size - progress.n)


def _pieces(checkpoint: Checkpoint) -> Pieces:
    model, (tables, tensors) = checkpoint.model, convert.checked_tensors(checkpoint)
    yield ROPE, np.repeat([1, 1e30], [GLOBAL_HEAD // 8, 3 * GLOBAL_HEAD // 8]).astype(bfloat16)
    for name, tensor in tables.items():
        yield from _table(name, tensor, table_factor(model, name))
    for name, tensor in tensors.items():
        stored = stored_name(name)
        if len(tensor.shape) == 1:
            yield stored, convert.finite(name, tensor.whole()).astype(bfloat16)
        elif is_dense(name):
            bands = np.concatenate(list(convert.packed_parts(name, tensor, BF16))).view(bfloat16)
            parts = _dense_parts(name, model)
            yield from zip(parts, np.split(bands, len(parts)), strict=True)
            tiles = bands.reshape(len(bands) // 2, 2, -1, BLOCK_INPUTS, PANEL).transpose(0, 2, 1, 4, 3)
            yield f"{stored}_prefill", tiles
        else:
            yield from ((stored, bands) for bands in convert.packed_parts(name, tensor, Q4NX))


def _table(name: str, tensor: Tensor, factor: float) -> Pieces:
    rows, width = tensor.shape
    step = max(1, convert.WEIGHTS_AT_ONCE // width)
    for start in range(0, rows, step):
        groups = tensor.lookup(np.arange(start, min(start + step, rows))).reshape(-1, 32)
        scales = convert.finite(name, np.abs(groups).max(axis=1, keepdims=True) / 127)
        yield stored_name(name), np.rint(groups / np.where(scales == 0, 1, scales)).astype(np.int8)
        yield f"{stored_name(name)}.scale", scales * factor


def _config(model: ModelConfig) -> dict[str, Any]:
    geometry = geometry_of(model)
    kinds = [model.attentions[layer.kind] for layer in model.layers]
    config = {
        "model_type": "gemma4_text",
        "num_hidden_layers": len(model.layers),
        "num_kv_shared_layers": sum(layer.kv_layer != index for index, layer in enumerate(model.layers)),
        "layer_types": ["sliding_attention" if kind.window else "full_attention" for kind in kinds],
        "hidden_size": model.hidden,
        "intermediate_size": geometry.mlp,
        "use_double_wide_mlp": geometry.shared_mlp != geometry.mlp,
        "num_attention_heads": HEADS,
        "num_key_value_heads": geometry.kv_heads,
        "head_dim": SLIDING_HEAD,
        "global_head_dim": GLOBAL_HEAD,
        "sliding_window": WINDOW,
        "hidden_size_per_layer_input": PER_LAYER,
        "vocab_size": model.vocabulary,
        "final_logit_softcapping": model.soft_cap,
        "max_position_embeddings": model.context,
    }
    for ours, standard in zip(model.attentions, model_config(config).attentions, strict=True):
        if not np.allclose(ours.frequencies, standard.frequencies, rtol=1e-3, atol=1e-12):
            raise StartupError("this model's RoPE is not Gemma 4's own, and a q4nx folder cannot say so")
    return config
