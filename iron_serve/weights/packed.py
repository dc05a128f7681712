"""A model's weights, ready for the CPU or the NPU: converted on first use, then read from the cache."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from iron_serve import kernels
from iron_serve.errors import StartupError
from iron_serve.home import cached_folder, code_version, fingerprint
from iron_serve.kernels.launch import aligned
from iron_serve.kernels.panels import LAYOUTS, Matrix
from iron_serve.weights import hf_folder, q4nx_folder
from iron_serve.weights.checkpoint import Checkpoint, Table
from iron_serve.weights.config import ModelConfig, TextConfig
from iron_serve.weights.convert import CONTENTS, TOKENIZER, WEIGHTS, Contents, convert
from iron_serve.weights.gguf_file import read_gguf
from iron_serve.weights.memory import require_memory
from iron_serve.weights.q4nx import Q4NX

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
    source, patterns = source.absolute(), (*hf_folder.FILES, q4nx_folder.WEIGHTS)
    files = sorted(path for pattern in patterns for path in source.glob(pattern)) if source.is_dir() else [source]
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    stamp = fingerprint(states, code_version(Path(__file__).parent), code_version(Path(kernels.__file__).parent))
    name = f"models/{fingerprint(str(source))}-{bits}bit{'-npu' if npu else ''}"
    folder = cached_folder(name, stamp, lambda draft: convert(read_checkpoint(source), bits, draft, npu), source)
    require_memory((folder / WEIGHTS).stat().st_size)

    contents = Contents.model_validate_json((folder / CONTENTS).read_bytes())
    if contents.changes:
        log.info("For the NPU, %s", "; ".join(contents.changes))
    # The NPU copies its weights into buffers of its own, so these need not stay in memory.
    data = np.asarray(np.memmap(folder / WEIGHTS, mode="r")) if npu else in_memory(folder / WEIGHTS)
    matrices, vectors = {}, {}
    for name, entry in contents.entries.items():
        part = data[entry.start : entry.stop]
        if entry.layout:
            layout, (outputs, inputs) = (LAYOUTS | {Q4NX.name: Q4NX})[entry.layout], entry.shape
            matrices[name] = Matrix(layout, outputs, inputs, part.reshape(-1, layout.panel_bytes(inputs)))
        else:
            vectors[name] = part.view(np.float32)
    tables = {name: Table(tensor) for name, tensor in contents.tables.items()}
    return Weights(
        contents.model, contents.text, folder / TOKENIZER, matrices, vectors, tables, fingerprint(name, stamp)
    )


def in_memory(path: Path) -> np.ndarray:
    data = aligned((path.stat().st_size,), np.uint8)
    with path.open("rb") as file:
        file.readinto(data.data)  # not mapped: numpy's own memory gets huge pages, worth 3% in decode
    return data


def read_checkpoint(source: Path) -> Checkpoint:
    try:
        if (source / q4nx_folder.WEIGHTS).is_file():
            return q4nx_folder.read_folder(source)
        return hf_folder.read_folder(source) if source.is_dir() else read_gguf(source)
    except OSError as error:
        raise StartupError(f"cannot read {error.filename or source}: {error.strerror or error}") from error
    except KeyError as error:
        raise StartupError(f"{source} is incomplete: it has no {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{source} has a bad config: {' '.join(map(str, first['loc']))} {first['msg']}") from error
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise StartupError(f"{source} has a bad config: {error}") from error
