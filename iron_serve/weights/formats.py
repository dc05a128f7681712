"""Tell a checkpoint's format by its path, and read it."""

from pathlib import Path

from pydantic import ValidationError

from iron_serve.errors import StartupError
from iron_serve.weights import hf_folder, q4nx_folder
from iron_serve.weights.checkpoint import Checkpoint
from iron_serve.weights.gguf_file import read_gguf


def files_of(source: Path) -> list[Path]:
    """`source` is a GGUF file or a model's folder."""
    patterns = (*hf_folder.FILES, q4nx_folder.WEIGHTS)
    return sorted(path for pattern in patterns for path in source.glob(pattern)) if source.is_dir() else [source]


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
