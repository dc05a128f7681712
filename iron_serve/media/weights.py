"""A tower's weights, ready for the kernels: converted on first use, then read from the cache."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iron_serve import kernels, weights
from iron_serve.home import cached_folder, code_version, fingerprint
from iron_serve.kernels.panels import LAYOUTS, Matrix
from iron_serve.media.attachment import Kind
from iron_serve.media.convert import Converter, Parts
from iron_serve.media.readers import Reader
from iron_serve.weights.packed import in_memory
from iron_serve.weights.quantize import ROUNDED

log = logging.getLogger(__name__)

WEIGHTS, CONTENTS = "weights.bin", "contents.json"
FEWEST_BITS = 8


@dataclass(frozen=True)
class TowerWeights:
    matrices: dict[str, Matrix]
    arrays: dict[str, np.ndarray]

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".attn_q") for name in self.matrices if name.endswith(".attn_q")]


def load_tower(reader: Reader, kind: Kind, hidden: int, bits: int) -> TowerWeights:
    bits = max(bits, FEWEST_BITS)
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in reader.files]
    code = [code_version(Path(file).parent) for file in (__file__, kernels.__file__, weights.__file__)]

    def build(folder: Path) -> None:
        log.info("Converting the %s encoder to %d bits; this happens once", kind, bits)
        converter = Converter(reader, ROUNDED[bits], hidden)
        _write(converter.vision() if kind == "image" else converter.audio(), folder)

    name = f"towers/{fingerprint(str(reader.files[0].absolute()))}-{kind}-{bits}bit"
    return _read(cached_folder(name, fingerprint(states, code, hidden), build, reader.files[0].absolute()))


def _write(parts: Parts, folder: Path) -> None:
    contents: dict[str, object] = {}
    with (folder / WEIGHTS).open("wb") as file:
        for name, part in parts:
            file.write(bytes(-file.tell() % 64))
            start = file.tell()
            if isinstance(part, Matrix):
                file.write(part.panels.data)
                contents[name] = start, file.tell(), part.panels.shape, (part.layout.name, part.outputs, part.inputs)
            else:
                file.write(np.ascontiguousarray(part, np.float32).data)
                contents[name] = start, file.tell(), part.shape, None
    (folder / CONTENTS).write_text(json.dumps(contents), encoding="utf-8")


def _read(folder: Path) -> TowerWeights:
    data, tower = in_memory(folder / WEIGHTS), TowerWeights({}, {})
    for name, (start, stop, shape, matrix) in json.loads((folder / CONTENTS).read_bytes()).items():
        if matrix:
            layout, outputs, inputs = matrix
            tower.matrices[name] = Matrix(LAYOUTS[layout], outputs, inputs, data[start:stop].reshape(shape))
        else:
            tower.arrays[name] = data[start:stop].view(np.float32).reshape(shape)
    return tower
