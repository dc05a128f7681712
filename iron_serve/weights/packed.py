"""A model's weights, ready for the CPU: converted on first use, then read from the cache."""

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
from iron_serve.weights import hf_folder
from iron_serve.weights.checkpoint import Checkpoint, Table
from iron_serve.weights.config import ModelConfig, TextConfig
from iron_serve.weights.convert import CONTENTS, TOKENIZER, WEIGHTS, Contents, convert
from iron_serve.weights.gguf_file import read_gguf


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    text: TextConfig
    tokenizer: Path
    matrices: dict[str, Matrix]
    vectors: dict[str, np.ndarray]
    tables: dict[str, Table]

    def summary(self) -> str:
        sizes = Counter[str]()
        for matrix in self.matrices.values():
            sizes[matrix.layout.name] += matrix.panels.nbytes
        return ", ".join(f"{size / 1e6:.0f} MB of {name}" for name, size in sizes.most_common())


def load_weights(source: Path, bits: int) -> Weights:
    """`source` is a GGUF file or a Hugging Face folder. `bits` is for the tensors that cannot run as they are."""
    source = source.absolute()
    files = (
        sorted(path for pattern in hf_folder.FILES for path in source.glob(pattern)) if source.is_dir() else [source]
    )
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    stamp = fingerprint(states, code_version(Path(__file__).parent), code_version(Path(kernels.__file__).parent))
    name = f"models/{fingerprint(str(source))}-{bits}bit"
    folder = cached_folder(name, stamp, lambda draft: convert(_read(source), bits, draft))

    contents = Contents.model_validate_json((folder / CONTENTS).read_bytes())
    data = aligned(((folder / WEIGHTS).stat().st_size,), np.uint8)
    with (folder / WEIGHTS).open("rb") as file:
        file.readinto(data.data)  # not mapped: numpy's own memory gets huge pages, worth 3% in decode
    matrices, vectors = {}, {}
    for name, entry in contents.entries.items():
        part = data[entry.start : entry.stop]
        if entry.layout:
            layout, (outputs, inputs) = LAYOUTS[entry.layout], entry.shape
            matrices[name] = Matrix(layout, outputs, inputs, part.reshape(-1, layout.panel_bytes(inputs)))
        else:
            vectors[name] = part.view(np.float32)
    tables = {name: Table(tensor) for name, tensor in contents.tables.items()}
    return Weights(contents.model, contents.text, folder / TOKENIZER, matrices, vectors, tables)


def _read(source: Path) -> Checkpoint:
    try:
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
