"""Write a checkpoint's weights as the CPU kernels read them, a few rows at a time."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

from iron_serve.errors import StartupError
from iron_serve.kernels.panels import BF16, LAYOUTS, PANEL, Layout, pack
from iron_serve.weights.checkpoint import Checkpoint, Tensor
from iron_serve.weights.config import GEMMA4_TEXT, ModelConfig, TextConfig
from iron_serve.weights.quantize import ROUNDED, round_to, split_blocks

WEIGHTS, TOKENIZER, CONTENTS = "weights.bin", "tokenizer.json", "contents.json"
WEIGHTS_AT_ONCE = 1 << 18  # small enough that numpy's temporaries stay in cache


class Entry(BaseModel):
    """A matrix or a float32 vector in the weights file."""

    start: int
    stop: int
    shape: tuple[int, ...]
    layout: str | None


class Contents(BaseModel):
    model: ModelConfig
    text: TextConfig
    entries: dict[str, Entry]
    tables: dict[str, Tensor]


def convert(checkpoint: Checkpoint, bits: int, folder: Path) -> None:
    model, entries = checkpoint.model, {}
    stored = 1 + max((int(name.split(".")[1]) for name in checkpoint.tensors if name.startswith("blk.")), default=0)
    if stored > len(model.layers):
        raise StartupError(f"the checkpoint has {stored} layers, but the model's config has {len(model.layers)}")
    tables = {name: _tensor(checkpoint, name, shape) for name, shape in model.table_shapes().items()}
    tensors = {name: _tensor(checkpoint, name, shape) for name, shape in model.weight_shapes()}
    total = sum(math.prod(tensor.shape) for tensor in tensors.values())
    progress = tqdm(desc="Converting", total=total, unit=" weights", unit_scale=True, delay=0.5)
    with (folder / WEIGHTS).open("wb") as file, progress, np.errstate(all="ignore"):
        for name, tensor in tensors.items():
            layout = _layout(name, tensor, bits) if len(tensor.shape) == 2 else None
            file.write(bytes(-file.tell() % 64))
            start = file.tell()
            for part in _panels(name, tensor, layout) if layout else [_finite(name, tensor.vector())]:
                file.write(part.data)
            entries[name] = Entry(
                start=start, stop=file.tell(), shape=tensor.shape, layout=layout.name if layout else None
            )
            progress.update(math.prod(tensor.shape))
    text = checkpoint.text.model_copy(update=GEMMA4_TEXT) if model.family == "gemma4" else checkpoint.text
    contents = Contents(model=model, text=text, entries=entries, tables=tables)
    (folder / CONTENTS).write_text(contents.model_dump_json(), encoding="utf-8")
    (folder / TOKENIZER).write_text(checkpoint.tokenizer_json, encoding="utf-8")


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


def _panels(name: str, tensor: Tensor, layout: Layout) -> Iterator[np.ndarray]:
    outputs, inputs = tensor.shape
    unit = tensor.interleaved_head or PANEL
    step = max(1, WEIGHTS_AT_ONCE // inputs // unit) * unit
    for start in range(0, outputs, step):
        raw = tensor.raw_rows(start, min(step, outputs - start))
        codes = split_blocks(raw, layout) if tensor.type.name == layout.name else round_to(tensor.floats(raw), layout)
        for floats in (codes.codes if layout is BF16 else codes.scales, codes.minimums):
            if floats is not None:
                _finite(name, floats)
        yield pack(codes).panels


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise StartupError(f"the tensor {name} holds values that are not finite: the checkpoint is damaged")
    return values
