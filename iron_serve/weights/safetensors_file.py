"""Find the tensors in a safetensors file."""

import json
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType
from safetensors import SafetensorError, safe_open

from iron_serve.errors import StartupError
from iron_serve.weights.checkpoint import Tensor


class SafetensorsFile:
    """The library checks the file, but does not tell where a tensor lies, and tables are read a row at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                with safe_open(path, "numpy") as checked:
                    names = checked.keys()
            except SafetensorError as error:
                raise StartupError(f"{path.name} is truncated or damaged ({error}). Download it again") from error
            header, self._start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        self.entries: dict[str, Any] = {name: header[name] for name in names}

    def offset(self, name: str) -> int:
        return self._start + self.entries[name]["data_offsets"][0]

    def tensor(self, name: str) -> Tensor:
        kind, shape = self.entries[name]["dtype"], tuple(self.entries[name]["shape"])
        if kind not in ("F32", "F16", "BF16"):
            raise StartupError(f"{name} in {self.path.name} has the type {kind}, not F32, F16 or BF16")
        return Tensor(self.path, self.offset(name), GGMLQuantizationType[kind], shape or (1,))
