"""Write a checkpoint's weights as the CPU kernels or the NPU's operators read them, a few rows at a time."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

from iron_serve.errors import StartupError
from iron_serve.kernels.panels import BF16, LAYOUTS, PANEL, Q4_0, Q4_1, Codes, Layout, pack
from iron_serve.weights import store
from iron_serve.weights.checkpoint import Checkpoint, Tensor
from iron_serve.weights.config import GEMMA4_TEXT, ModelConfig, TextConfig
from iron_serve.weights.npu_geometry import geometry_of
from iron_serve.weights.q4nx import Q4NX, BlockTensor, ScaledTensor, headers, pack_bands
from iron_serve.weights.q4nx_folder import is_dense
from iron_serve.weights.quantize import ROUNDED, round_to, round_with_minimums, split_blocks

TOKENIZER, CONTENTS = "tokenizer.json", "contents.json"
WEIGHTS_AT_ONCE = 1 << 18  # small enough that numpy's temporaries stay in cache
FOUR_BIT = (Q4_0.name, Q4_1.name)


class Contents(BaseModel):
    model: ModelConfig
    text: TextConfig
    tables: dict[str, ScaledTensor | Tensor]
    changes: list[str]  # what the conversion did to the weights that the user did not ask for


def convert(checkpoint: Checkpoint, bits: int, folder: Path, npu: bool = False) -> None:
    model, (tables, tensors) = checkpoint.model, checked_tensors(checkpoint)
    changes = npu_changes(checkpoint, bits) if npu else []
    with np.errstate(all="ignore"):
        store.write(folder, _items(tensors, bits, npu))
    text = checkpoint.text.model_copy(update=GEMMA4_TEXT) if model.family == "gemma4" else checkpoint.text
    contents = Contents(model=model, text=text, tables=tables, changes=changes)
    (folder / CONTENTS).write_text(contents.model_dump_json(), encoding="utf-8")
    (folder / TOKENIZER).write_text(checkpoint.tokenizer_json, encoding="utf-8")


def _items(tensors: dict[str, Tensor], bits: int, npu: bool) -> Iterator[store.Item]:
    total = sum(math.prod(tensor.shape) for tensor in tensors.values())
    with tqdm(desc="Converting", total=total, unit=" weights", unit_scale=True, delay=0.5) as progress:
        for name, tensor in tensors.items():
            layout = None if len(tensor.shape) == 1 else _npu_layout(name) if npu else _layout(name, tensor, bits)
            pieces = packed_parts(name, tensor, layout) if layout else [finite(name, tensor.whole())]
            yield store.Item(name, tensor.shape, layout, pieces)
            progress.update(math.prod(tensor.shape))


def checked_tensors(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tables, and the matrices and vectors."""
    model = checkpoint.model
    stored = 1 + max((int(name.split(".")[1]) for name in checkpoint.tensors if name.startswith("blk.")), default=0)
    if stored > len(model.layers):
        raise StartupError(f"the checkpoint has {stored} layers, but the model's config has {len(model.layers)}")
    tables = {name: _tensor(checkpoint, name, shape) for name, shape in model.table_shapes().items()}
    return tables, {name: _tensor(checkpoint, name, shape) for name, shape in model.weight_shapes()}


def npu_changes(checkpoint: Checkpoint, bits: int) -> list[str]:
    """Return what q4nx will lose of these weights, or refuse if that is more than `bits` allows."""
    geometry_of(checkpoint.model)
    tensors = checked_tensors(checkpoint)[1]
    sources = {name: t for name, t in tensors.items() if len(t.shape) == 2 and _npu_layout(name) is Q4NX}
    wider = sorted({t.type.name for name, t in sources.items() if name != "output" and t.type.name not in FOUR_BIT})
    if wider and bits != 4:
        raise StartupError(
            f"the NPU runs Q4_0 and Q4_1 layers, and this model has {' and '.join(wider)} ones. "
            "--bits 4 rounds them, at some cost in quality"
        )
    changes = []
    if (head := sources["output"].type.name) not in FOUR_BIT:
        changes.append(f"the head is rounded anew, from {head} to 4 bits")
    if any(t.type.name in FOUR_BIT and not isinstance(t, BlockTensor) for t in sources.values()):
        changes.append("4-bit weights keep their codes, and their scales are narrowed to bf16")
    return changes


def _tensor(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = checkpoint.tensors.get(name)
    if tensor is None:
        raise StartupError(f"the checkpoint lacks the tensor {name}")
    if tensor.shape != shape:
        raise StartupError(f"the tensor {name} has the shape {tensor.shape}, but the model's config implies {shape}")
    try:
        tensor.floats(np.zeros((1, tensor.row_bytes), np.uint8))
    except NotImplementedError:
        raise StartupError(f"the tensor {name} has the type {tensor.type.name}, which is not supported") from None
    return tensor


def _layout(name: str, tensor: Tensor, bits: int) -> Layout:
    stored = LAYOUTS.get(tensor.type.name)
    if stored and stored is not BF16:
        return stored
    return ROUNDED[max(bits, 8) if name == "output" else bits]  # no later layer averages out the head's errors


def _npu_layout(name: str) -> Layout:
    return BF16 if is_dense(name) else Q4NX


def packed_parts(name: str, tensor: Tensor, layout: Layout) -> Iterator[np.ndarray]:
    outputs, inputs = tensor.shape
    unit = tensor.interleaved_head or PANEL
    step = max(1, WEIGHTS_AT_ONCE // inputs // unit) * unit
    for start in range(0, outputs, step):
        count = min(step, outputs - start)
        if layout is Q4NX and isinstance(tensor, BlockTensor):
            finite(name, headers(bands := tensor.bands(start, count)))
            yield bands
            continue
        codes = _codes(tensor, tensor.raw_rows(start, count), layout)
        for floats in (codes.codes if layout is BF16 else codes.scales, codes.minimums):
            if floats is not None:
                finite(name, floats)
        yield pack_bands(codes) if layout is Q4NX else pack(codes).panels


def _codes(tensor: Tensor, raw: np.ndarray, layout: Layout) -> Codes:
    stored = tensor.type.name
    if stored == layout.name or (layout is Q4NX and stored in FOUR_BIT):
        return split_blocks(raw, LAYOUTS[stored])
    return round_with_minimums(tensor.floats(raw)) if layout is Q4NX else round_to(tensor.floats(raw), layout)


def finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise StartupError(f"the tensor {name} holds values that are not finite: the checkpoint is damaged")
    return values
