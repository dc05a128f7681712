"""A model's eyes and ears. Nothing is found, fetched or loaded until a request needs it."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from hashlib import sha256

import numpy as np

from iron_serve.errors import RequestError, StartupError
from iron_serve.media import images, mel, sounds
from iron_serve.media.attachment import Attachment, Kind, refusal
from iron_serve.media.audio import AudioGraph
from iron_serve.media.files import TowerFiles
from iron_serve.media.graph import Encoding
from iron_serve.media.prompt import Item
from iron_serve.media.vision import VisionGraph
from iron_serve.media.weights import TowerWeights, load_tower
from iron_serve.operators.cpu import Device

log = logging.getLogger(__name__)

MOST_FILES = 100
MOST_SECONDS = 3600  # of all a request's audio
REMEMBERED_TOKENS = 16_384  # of recent files, which each turn of a chat sends again: about 200 MB on E2B
DECODERS = 2  # files decoded at once, since the largest takes a gigabyte


class Towers:
    def __init__(self, files: TowerFiles, device: Device, bits: int) -> None:
        self._files, self._device, self._bits = files, device, bits
        self._loaded: dict[Kind, TowerWeights] = {}
        self._loading = {"image": threading.Lock(), "audio": threading.Lock()}
        self._decoding = threading.Semaphore(DECODERS)
        self._recent: OrderedDict[tuple[Kind, str, bytes], list[Item]] = OrderedDict()
        self._remembering = threading.Lock()

    def move_to(self, device: Device) -> None:
        self._device = device

    def unload(self) -> None:
        """The weights load again when they are next needed."""
        self._loaded = {}
        with self._remembering:
            self._recent.clear()

    def offers(self, kind: Kind) -> bool:
        """Say whether the tower is on disk or may be fetched, without using the network."""
        try:
            return kind in self._loaded or bool(self._files.repository or self._files.on_disk(kind))
        except (StartupError, OSError):
            return False

    def prepare(self, attachments: Sequence[Attachment], most_tokens: int | None = None) -> list[list[Item]]:
        """Return each file's items: one for an image, one for each window of a recording.

        It blocks, for minutes if a tower must be downloaded, so it belongs on neither the event loop's thread nor the
        engine's. It stops as soon as the items pass `most_tokens`.
        """
        if len(attachments) > MOST_FILES:
            raise attachments[MOST_FILES].refusal(f"is past the limit of {MOST_FILES} images and recordings a request")
        prepared, seconds, tokens = [], 0.0, 0
        for file in attachments:
            if not self.offers(file.kind):
                self._load(file.kind, file.part)
            prepared.append(items := self._items(file))
            seconds += sum(len(item.content) / mel.RATE for item in items if item.kind == "audio")
            tokens += sum(item.count for item in items)
            if seconds > MOST_SECONDS + 1:
                raise file.refusal(f"takes the request's audio past {MOST_SECONDS} seconds")
            if most_tokens is not None and tokens > most_tokens:
                message = f"The {file.kind} in {file.part} takes the prompt past the context of {most_tokens} tokens."
                raise RequestError(message, code="context_length_exceeded", param=file.part)
        for file in attachments:  # last, so that a bad file does not wait for a download
            self._load(file.kind, file.part)
        return prepared

    def _items(self, file: Attachment) -> list[Item]:
        key = (file.kind, file.detail, sha256(file.data).digest())
        with self._remembering:
            items = self._recent.get(key)
        if items is None:
            with self._decoding:
                items = self._decode(file)
        with self._remembering:
            self._recent[key] = items
            self._recent.move_to_end(key)
            while sum(item.count for kept in self._recent.values() for item in kept) > REMEMBERED_TOKENS:
                self._recent.popitem(last=False)
        return items

    def _decode(self, file: Attachment) -> list[Item]:
        if file.kind == "image":
            pixels = images.read_image(file)
            return [Item("image", pixels, images.token_count(pixels), self._see)]
        windows = sounds.windows(sounds.read_sound(file, MOST_SECONDS))
        return [Item("audio", samples, mel.token_count(samples), self._hear) for samples in windows]

    def _see(self, pixels: np.ndarray) -> Encoding:
        return VisionGraph(self._device, self._weights("image")).encode(pixels)

    def _hear(self, samples: np.ndarray) -> Encoding:
        return AudioGraph(self._device, self._weights("audio")).encode(samples)

    def _weights(self, kind: Kind) -> TowerWeights:
        self._load(kind, "the request")  # an idle unload may have come since `prepare`
        return self._loaded[kind]

    def _load(self, kind: Kind, part: str) -> None:
        files, refused = self._files, partial(refusal, kind, part)
        with self._loading[kind]:
            if kind in self._loaded:
                return
            try:
                if (reader := files.on_disk(kind) or files.fetch(kind)) is None:
                    advice = "A GGUF model needs its mmproj file in the same folder"
                    raise refused(f"cannot be used: this model's files include no {kind} encoder. {advice}")
                self._loaded[kind] = load_tower(reader, kind, files.hidden, self._bits)
            except (StartupError, OSError) as error:
                log.error("Cannot load the %s encoder: %s", kind, error)
                raise refused(f"needs an encoder that failed to load: {error}", status=503) from error
            log.info("Loaded the %s encoder from %s", kind, reader.files[0].name)
