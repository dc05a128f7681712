"""A model's weights, ready for the CPU or the NPU: converted on first use, then read from the cache."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iron_serve import kernels, weights
from iron_serve.home import cached_folder, code_version, files_version, fingerprint, origin_of
from iron_serve.kernels.panels import Matrix
from iron_serve.machine import require_memory
from iron_serve.weights import store
from iron_serve.weights.checkpoint import Table
from iron_serve.weights.config import ModelConfig, TextConfig
from iron_serve.weights.convert import CONTENTS, TOKENIZER, Contents, convert
from iron_serve.weights.formats import files_of, read_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    text: TextConfig
    tokenizer: Path
    matrices: dict[str, Matrix]
    vectors: dict[str, np.ndarray]
    tables: dict[str, Table]
    stamp: str = ""  # changes with the checkpoint's files, and with how they were converted

    @property
    def nbytes(self) -> int:
        return sum(matrix.panels.nbytes for matrix in self.matrices.values())

    def summary(self) -> str:
        sizes = Counter[str]()
        for matrix in self.matrices.values():
            sizes[matrix.layout.name] += matrix.panels.nbytes
        return ", ".join(f"{size / 1e6:.0f} MB of {name}" for name, size in sizes.most_common())


def load_weights(source: Path, bits: int, npu: bool = False) -> Weights:
    """`source` is a GGUF file or a model's folder. `bits` is for the tensors that cannot run as they are."""
    source = origin_of(source)
    name = f"models/{fingerprint(str(source))}-{bits}bit{'-npu' if npu else ''}"
    stamp = fingerprint(files_version(files_of(source)), code_version(kernels, weights))
    folder = cached_folder(name, stamp, lambda draft: convert(read_checkpoint(source), bits, draft, npu), source)
    require_memory(store.size(folder))

    contents = Contents.model_validate_json((folder / CONTENTS).read_bytes())
    if contents.changes:
        log.info("For the NPU, %s", "; ".join(contents.changes))
    matrices, vectors = store.read(folder, mapped=npu)  # the NPU copies its weights into buffers of its own
    tables = {name: Table(tensor) for name, tensor in contents.tables.items()}
    return Weights(
        contents.model, contents.text, folder / TOKENIZER, matrices, vectors, tables, fingerprint(name, stamp)
    )
