"""Find the file that holds a tower: beside the model, or else in the model's Hub repository."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from iron_serve.media.attachment import Kind
from iron_serve.media.names import PROJECTIONS
from iron_serve.media.readers import FastFlowReader, HuggingFaceReader, MmprojReader, Reader
from iron_serve.weights import hub

FASTFLOW_FILES = {"image": "vision_weight.q4nx", "audio": "audio_weight.q4nx"}
PROJECTORS = {"image": ("clip.vision.projector_type", "gemma4v"), "audio": ("clip.audio.projector_type", "gemma4a")}


@dataclass(frozen=True)
class TowerFiles:
    source: Path  # the text model's file or folder
    hidden: int  # its width

    @property
    def folder(self) -> Path:
        return self.source if self.source.is_dir() else self.source.parent

    @property
    def repository(self) -> str | None:
        """Return the Hub repository that the model came from, if its towers would be separate files there."""
        folder = self.folder.absolute()
        separate = not self.source.is_dir() or any(folder.glob("*.q4nx"))
        return hub.repository_of_snapshot(folder) if separate else None

    def on_disk(self, kind: Kind) -> Reader | None:
        projection, (key, projector) = PROJECTIONS[kind], PROJECTORS[kind]
        for name in self._candidates(kind, [path.name for path in self.folder.iterdir()]):
            if name == FASTFLOW_FILES[kind]:
                return FastFlowReader([self.folder / name])
            reader = MmprojReader(self.folder / name)  # a folder may hold other models' files too
            tensor = reader.tensors.get(projection)
            if reader.metadata.get(key) == projector and tensor and tensor.shape[0] == self.hidden:
                return reader
        shards = HuggingFaceReader(sorted(self.source.glob("model*.safetensors")) if self.source.is_dir() else [])
        return shards if f"{projection}.weight" in shards else None

    def fetch(self, kind: Kind) -> Reader | None:
        """Download the tower from the same revision as the model, if the repository has it."""
        if self.repository is None:
            return None
        hub.add_to_snapshot(self.repository, self.folder.absolute(), lambda names: self._candidates(kind, names)[:1])
        return self.on_disk(kind)

    def _candidates(self, kind: Kind, names: list[str]) -> list[str]:
        """Return the names that may be the tower's, likeliest first. Float32 only doubles the download."""
        if self.source.is_dir():
            return [name for name in names if name == FASTFLOW_FILES[kind]]

        def rank(name: str) -> tuple[bool, float, str]:
            return "f32" in name.lower(), -SequenceMatcher(None, name.lower(), self.source.name.lower()).ratio(), name

        visible = (name for name in names if "/" not in name and not name.startswith("."))
        return sorted(
            (name for name in visible if "mmproj" in name.lower() and name.lower().endswith(".gguf")), key=rank
        )
