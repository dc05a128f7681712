"""Find the file that holds a tower: beside the model, or else in the model's Hub repository."""

import logging
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from iron_serve.errors import StartupError
from iron_serve.media.attachment import Kind
from iron_serve.media.names import PROJECTIONS
from iron_serve.media.readers import FastFlowReader, HuggingFaceReader, MmprojReader, Reader

log = logging.getLogger(__name__)

FASTFLOW_FILES = {"image": "vision_weight.q4nx", "audio": "audio_weight.q4nx"}
PROJECTORS = {"image": ("clip.vision.projector_type", "gemma4v"), "audio": ("clip.audio.projector_type", "gemma4a")}
_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}$")  # a folder of the Hub's cache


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
        snapshot = _SNAPSHOT.search(self.folder.absolute().as_posix())
        separate = not self.source.is_dir() or any(self.folder.glob("*.q4nx"))
        return f"{snapshot[1]}/{snapshot[2]}" if snapshot and separate else None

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
        import httpx2
        from huggingface_hub import errors, hf_hub_download, model_info  # slow to import

        revision, cache = self.folder.absolute().name, self.folder.absolute().parents[2]
        try:
            listed = model_info(self.repository, revision=revision, timeout=30).siblings or []
            for name in self._candidates(kind, [file.rfilename for file in listed])[:1]:
                log.info("Downloading %s from %s; this happens once", name, self.repository)
                hf_hub_download(self.repository, name, revision=revision, cache_dir=cache)
        except (OSError, httpx2.HTTPError, errors.XetDownloadError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"cannot download it from {self.repository}: {cause}") from error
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
