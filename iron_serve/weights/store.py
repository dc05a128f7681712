"""Converted weights on disk: one file of packed matrices and float32 arrays, and an index of where each lies."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, TypeAdapter

from iron_serve.kernels.launch import aligned
from iron_serve.kernels.panels import LAYOUTS, Layout, Matrix
from iron_serve.kernels.tiles import LINE
from iron_serve.weights.q4nx import Q4NX

DATA, INDEX = "weights.bin", "index.json"


class Item(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layout: Layout | None  # None for float32
    pieces: Iterable[np.ndarray]  # its bytes, in order


class _Entry(BaseModel):
    start: int
    stop: int
    shape: tuple[int, ...]
    layout: str | None


_INDEX = TypeAdapter(dict[str, _Entry])


def write(folder: Path, items: Iterable[Item]) -> None:
    entries = {}
    with (folder / DATA).open("wb") as file:
        for name, shape, layout, pieces in items:
            file.write(bytes(-file.tell() % LINE))
            start = file.tell()
            file.writelines(piece.data for piece in pieces)
            entries[name] = _Entry(start=start, stop=file.tell(), shape=shape, layout=layout.name if layout else None)
    (folder / INDEX).write_bytes(_INDEX.dump_json(entries))


def read(folder: Path, mapped: bool = False) -> tuple[dict[str, Matrix], dict[str, np.ndarray]]:
    """Unless mapped, they are read into numpy's own memory, which gets huge pages: worth 3% in decode."""
    if mapped:
        data = np.asarray(np.memmap(folder / DATA, mode="r"))
    else:
        with (folder / DATA).open("rb") as file:
            file.readinto((data := aligned((size(folder),), np.uint8)).data)
    matrices, arrays = {}, {}
    for name, entry in _INDEX.validate_json((folder / INDEX).read_bytes()).items():
        part = data[entry.start : entry.stop]
        if entry.layout:
            layout, (outputs, inputs) = (LAYOUTS | {Q4NX.name: Q4NX})[entry.layout], entry.shape
            matrices[name] = Matrix(layout, outputs, inputs, part.reshape(-1, layout.panel_bytes(inputs)))
        else:
            arrays[name] = part.view(np.float32).reshape(entry.shape)
    return matrices, arrays


def size(folder: Path) -> int:
    return (folder / DATA).stat().st_size
