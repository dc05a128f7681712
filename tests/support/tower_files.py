"""Write the tiny towers as llama.cpp's and FastFlowLM's converters would. GGUF's names come from the gguf package."""

import re

import gguf
import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from tests.support import tiny_towers
from tests.support.gguf_files import Type, finish

SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")

# From GGUF's names, in order.
FASTFLOW_NAMES = (
    (r"^v\.blk\.(\d+)\.attn_out\.(.*_m..)$", r"vision.\1.attn_out_\2"),
    (r"^v\.blk\.(\d+)\.attn_([qkv])\.(.*_m..)$", r"vision.\1.vision_attn.\2_\3"),
    (r"^v\.blk\.(\d+)\.ffn_(gate|up|down)\.(.*_m..)$", r"vision.\1.ffn.\2_\3"),
    (r"^v\.blk\.(\d+)\.attn_([qkv]|out)\.", r"vision.\1.vision_attn.\2_proj."),
    (r"^v\.blk\.(\d+)\.attn_([qk]_norm)", r"vision.\1.vision_attn.\2"),
    (r"^v\.blk\.(\d+)\.attn_post_norm", r"vision.\1.post_attn_norm"),
    (r"^v\.blk\.(\d+)\.ln", r"vision.\1.norm"),
    (r"^v\.position_embd.weight", "vision.patch_embedder.position_embedding_table"),
    (r"^v\.(blk\.)?", "vision."),
    (r"^mm\.input_projection", "vision.embedding_projection"),
    (r"^mm\.a\.input_projection", "audio.embedding_projection"),
    (r"^a\.input_projection", "audio.encode_input_projection"),
    (r"^a\.pre_encode\.out", "audio.pre_encoder"),
    (r"^a\.conv1d\.", "audio.subsample.conv_layer"),
    (r"^a\.blk\.", "audio."),
    (r"\.ffn_(gate|up|down)", r".ffn.\1_proj"),
    (r"\.attn_([qkv]|out)\.", r".attn_\1_proj."),
    (r"\.attn_k_rel\.weight", ".attn_k_proj.rel_weight"),
    (r"\.conv_pw", ".conv_pw_"),
    (r"\.per_dim", ".pre_dim"),
)


def gguf_tensors():
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    for name, stored in tiny_towers.weights().items():
        values = np.atleast_1d(stored.astype(np.float32))
        name = name.replace("model.audio_tower.", "conformer.").replace(".linear.", ".")
        name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
        if name.endswith("per_dim_scale"):
            values = np.log1p(np.exp(values))
        if "depthwise" in name:
            values = values[:, 0]
        if "patch_embedder.input_proj" in name:
            values = values.reshape(-1, 16, 16, 3).transpose(0, 3, 1, 2)
        yield names.get_name(name if name.endswith(SUFFIXES) else f"{name}.weight", SUFFIXES), values


def write_mmproj(path, kind=Type.BF16, edit=lambda tensors: None, projector="gemma4"):
    writer, tensors = gguf.GGUFWriter(path, "clip"), dict(gguf_tensors())
    writer.add_clip_vision_projector_type(f"{projector}v")
    writer.add_clip_audio_projector_type(f"{projector}a")
    edit(tensors)
    for name, values in tensors.items():
        stored = kind if values.ndim == 2 and "conv_dw" not in name else Type.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    return finish(writer, path)


def tiled(matrix, height=32, width=64):
    """The real tile is 64 by 256, which is larger than these matrices."""
    width = width if matrix.shape[1] % width == 0 else 32
    bands = [np.split(band, matrix.shape[1] // width, axis=1) for band in np.split(matrix, len(matrix) // height)]
    return np.array([[tile.ravel() for tile in band] for band in bands])


def write_fastflow(folder):
    files = {"vision": {}, "audio": {}}
    for name, values in gguf_tensors():
        if "position_embd" in name:
            values = np.stack([tiled(axis.T) for axis in values])
        elif "patch_embd" in name:
            values = tiled(values.transpose(0, 2, 3, 1).reshape(len(values), -1))
        elif "conv_dw" in name:
            values = values.T
        elif values.ndim == 2 and "k_rel" not in name:
            values = tiled(values)
        for pattern, replacement in FASTFLOW_NAMES:
            name = re.sub(pattern, replacement, name)
        files[name.partition(".")[0]][f"model.{name}"] = np.ascontiguousarray(values, bfloat16)
    for tower, tensors in files.items():
        save_file(tensors, folder / f"{tower}_weight.q4nx")
    return folder
