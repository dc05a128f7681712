"""A tower's weights, ready for the kernels: converted on first use, then read from the cache."""

import logging
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import numpy as np

from iron_serve import kernels, media, weights
from iron_serve.home import cached_folder, code_version, files_version, fingerprint, origin_of
from iron_serve.kernels.panels import Matrix
from iron_serve.media.attachment import Kind
from iron_serve.media.convert import Converter
from iron_serve.media.readers import Reader
from iron_serve.weights import store
from iron_serve.weights.quantize import ROUNDED

log = logging.getLogger(__name__)

FEWEST_BITS = 8


@dataclass(frozen=True)
class TowerWeights:
    matrices: dict[str, Matrix]
    arrays: dict[str, np.ndarray]

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".attn_q") for name in self.matrices if name.endswith(".attn_q")]


def load_tower(reader: Reader, kind: Kind, hidden: int, bits: int) -> TowerWeights:
    bits, origin = max(bits, FEWEST_BITS), origin_of(reader.files[0])

    def build(folder: Path) -> None:
        log.info("Converting the %s encoder to %d bits; this happens once", kind, bits)
        converter = Converter(reader, ROUNDED[bits], hidden)
        store.write(folder, starmap(_item, converter.vision() if kind == "image" else converter.audio()))

    name = f"towers/{fingerprint(str(origin))}-{kind}-{bits}bit"
    stamp = fingerprint(files_version(reader.files), code_version(kernels, weights, media), hidden)
    return TowerWeights(*store.read(cached_folder(name, stamp, build, origin)))


def _item(name: str, part: Matrix | np.ndarray) -> store.Item:
    if isinstance(part, Matrix):
        return store.Item(name, (part.outputs, part.inputs), part.layout, [part.panels])
    return store.Item(name, part.shape, None, [np.ascontiguousarray(part, np.float32)])
