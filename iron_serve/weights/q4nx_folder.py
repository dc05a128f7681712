"""Read a FastFlowLM model folder: model.q4nx beside Hugging Face's tokenizer files."""

import math
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from iron_serve.errors import StartupError
from iron_serve.kernels.panels import PANEL
from iron_serve.weights import hf_folder
from iron_serve.weights.checkpoint import Checkpoint, Tensor
from iron_serve.weights.config import ModelConfig
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.npu_geometry import GLOBAL_HEAD, geometry_of
from iron_serve.weights.q4nx import BLOCK_BYTES, BLOCK_INPUTS, BlockTensor, ScaledTensor, TiledTensor
from iron_serve.weights.safetensors_file import SafetensorsFile

WEIGHTS = "model.q4nx"
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", WEIGHTS)
DENSE = ("per_layer_model_proj", "inp_gate", "proj")  # the matrices that stay bf16

# FastFlowLM reads only these. It has RoPE compiled in, so any RoPE keys of a published config are not to be trusted.
CONFIG_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "global_head_dim", "sliding_window", "hidden_size_per_layer_input", "vocab_size"),
    *("num_kv_shared_layers", "final_logit_softcapping", "use_double_wide_mlp", "max_position_embeddings"),
)
_OWN_NAMES = {name: name for name in ("per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm")} | {
    "inp_gate": "inp_gate",
    "post_norm": "post_layernorm",
    "layer_output_scale": "layer_output_scale",
}
_NAMES = {ours: theirs for theirs, ours in hf_folder.GEMMA4_NAMES.items()} | _OWN_NAMES


def stored_name(name: str) -> str:
    """Return what model.q4nx calls the tensor of a GGUF name."""
    *layer, part = name.split(".")
    prefix = f"model.layers.{layer[1]}." if layer else "" if name == "output" else "model."
    return f"{prefix}{_NAMES[part]}.weight"


def is_dense(name: str) -> bool:
    return name.rpartition(".")[2] in DENSE


def table_factor(model: ModelConfig, name: str) -> float:
    """The tables are stored with Gemma's scaling already applied."""
    return math.sqrt(model.hidden if name == "token_embd" else model.per_layer_width or 1)


def read_folder(folder: Path) -> Checkpoint:
    config, file = hf_folder.read_json(folder / "config.json"), _File(folder / WEIGHTS)
    model = _model_config(config, file)
    geometry_of(model)
    tensors: dict[str, Tensor] = {
        name: file.table(stored_name(name), shape, table_factor(model, name))
        for name, shape in model.table_shapes().items()
    }
    for name, shape in model.weight_shapes():
        stored = stored_name(name)
        if name == "per_layer_model_proj":
            tensors[name] = file.tiled([f"{stored}_layer{index}" for index in range(len(model.layers))], shape)
        elif is_dense(name):
            tensors[name] = file.tiled([stored], shape)
        elif len(shape) == 2:
            offset = file.checked_offset(stored, "I8", (math.prod(shape) // (PANEL * BLOCK_INPUTS), BLOCK_BYTES))
            tensors[name] = BlockTensor(file.path, offset, Type.Q4_1, shape)
        else:
            tensors[name] = Tensor(file.path, file.checked_offset(stored, "BF16", shape), Type.BF16, shape)
    return Checkpoint(model, *hf_folder.read_text_files(folder, config), tensors)


def _model_config(config: dict[str, Any], file: "_File") -> ModelConfig:
    if not any(name.startswith("model.per_layer_model_proj") for name in file.entries):
        raise StartupError(f"{file.path} is not Gemma 4 E2B or E4B, the only FastFlowLM models that iron-serve reads")
    flat = config.get("text_config", {}) | config
    keys = {"max_position_embeddings": 131072} | {key: flat[key] for key in CONFIG_KEYS if key in flat}
    norms = [stored_name(f"blk.{index}.attn_q_norm") for index in range(keys["num_hidden_layers"])]
    kinds = [
        "full_attention" if file.entries[name]["shape"] == [GLOBAL_HEAD] else "sliding_attention" for name in norms
    ]
    return model_config({**keys, "model_type": "gemma4_text", "layer_types": kinds})


class _File(SafetensorsFile):
    def checked_offset(self, name: str, dtype: str, shape: tuple[int, ...]) -> int:
        entry = self.entries[name]
        if (entry["dtype"], tuple(entry["shape"])) != (dtype, shape):
            raise StartupError(
                f"{name} in {self.path} is {entry['dtype']} {entry['shape']}, where FastFlowLM's published files have "
                f"{dtype} {list(shape)}. `iron-serve convert` makes such a file from a GGUF or safetensors model"
            )
        return self.offset(name)

    def table(self, name: str, shape: tuple[int, ...], factor: float) -> ScaledTensor:
        offset, groups = self.checked_offset(name, "I8", shape), (shape[0], shape[1] // 32)
        scales = Tensor(self.path, self.checked_offset(f"{name}.scale", "F32", groups), Type.F32, groups)
        return ScaledTensor(self.path, offset, Type.I8, shape, scales=scales, factor=factor)

    def tiled(self, names: list[str], shape: tuple[int, ...]) -> TiledTensor:
        bands, inputs = shape[0] // PANEL // len(names), shape[1]
        starts = [self.checked_offset(name, "BF16", (bands, inputs, PANEL)) for name in names]
        offsets = tuple(start + 2 * PANEL * inputs * band for start in starts for band in range(bands))
        return TiledTensor(self.path, starts[0], Type.BF16, shape, band_offsets=offsets)
