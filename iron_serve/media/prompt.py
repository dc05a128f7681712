"""Put media into a prompt, where its chat template left a placeholder for each file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from iron_serve.engine.sequence import Media
from iron_serve.errors import RequestError
from iron_serve.media.attachment import Kind
from iron_serve.media.graph import Encoding

# The template's placeholder, and the tokens that open and close the soft tokens which replace it.
MARKERS: dict[Kind, tuple[str, str, str]] = {
    "image": ("<|image|>", "<|image>", "<image|>"),
    "audio": ("<|audio|>", "<|audio>", "<audio|>"),
}


@dataclass(eq=False)
class Item:
    """An image, or one window of a recording: decoded, but encoded only if the engine asks."""

    kind: Kind
    content: np.ndarray  # pixels or samples
    count: int  # of its soft tokens
    encoder: Callable[[np.ndarray], Encoding]

    def __post_init__(self) -> None:
        digest = sha256(repr((self.kind, self.content.shape)).encode() + self.content.tobytes()).digest()
        self.token = -1 - (int.from_bytes(digest[:8]) >> 1)  # no real token's id, yet an int64
        self._soft: np.ndarray | None = None

    def encode(self) -> Encoding:
        """The result is kept: the prefix cache misses if anything before the item has changed."""
        if self._soft is None:
            self._soft = yield from self.encoder(self.content)
        return self._soft


def splice(
    tokens: Sequence[int], files: Sequence[Sequence[Item]], id_of: Callable[[str], int | None]
) -> tuple[list[int], tuple[Media, ...]]:
    """Return the prompt with each placeholder replaced by the next file's items, and where those lie."""
    ids = {kind: [id_of(marker) for marker in markers] for kind, markers in MARKERS.items()}
    kinds = {placeholder: kind for kind, (placeholder, _, _) in ids.items()}
    if [kinds[token] for token in tokens if token in kinds] != [items[0].kind for items in files]:
        raise RequestError("The model's chat template has no place for some of this request's images or audio.")
    spliced, media, waiting = list[int](), [], iter(files)
    for token in tokens:
        if token not in kinds:
            spliced.append(token)
            continue
        for item in next(waiting):
            _, opener, closer = ids[item.kind]
            if opener is None or closer is None:
                raise RequestError(f"The model's tokenizer lacks the tokens that enclose {item.kind}.")
            media.append(Media(len(spliced) + 1, item.count, item.encode))
            spliced += [opener, *[item.token] * item.count, closer]
    return spliced, tuple(media)
