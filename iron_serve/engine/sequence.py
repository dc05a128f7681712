"""One reply being generated, and what the engine reports about it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from iron_serve.engine.sampling import Draw, Logprobs, Sampler, logprobs
from iron_serve.errors import RequestError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    id: int
    logprobs: Logprobs | None
    finish: FinishReason | None  # "stop" means that this token is a stop token


class Guide(Protocol):
    """Holds a reply to a grammar. It is called on the engine's thread."""

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits, or a copy with -inf for each token that may not come next."""
        ...

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Media:
    """An image or a recording. Its positions hold a negative id made from its content, which keys the prefix cache."""

    start: int
    count: int
    encode: Callable[[], Generator[None, None, np.ndarray]]  # yields between slices; returns [count, hidden]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply
    limit: int  # the most tokens it may reach
    stop_ids: frozenset[int]
    sampler: Sampler
    top_logprobs: int | None
    report: Callable[[Token | RequestError], None]  # called on the engine's thread, and must not block
    guide: Guide | None = None
    media: tuple[Media, ...] = ()
    cached: int = 0  # how many of the prompt's tokens came from the prefix cache
    computed: int = 0  # how many of the tokens have their keys and values in `kv`
    kv: Any = None
    ended: bool = False  # any thread may set this to cancel
    row: int | None = None  # which row of its last step gave the newest token
    soft: dict[int, np.ndarray] = field(default_factory=dict)  # the encoded media, by position

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._encoder: tuple[Media, Generator[None, None, np.ndarray]] | None = None

    @property
    def awaits_media(self) -> Media | None:
        return next((m for m in self.media if m.start + m.count > self.computed and m.start not in self.soft), None)

    def encode_a_slice(self) -> None:
        if self._encoder is None and (media := self.awaits_media):
            self._encoder = media, media.encode()
        assert self._encoder
        try:
            next(self._encoder[1])
        except StopIteration as done:
            self.soft.update(enumerate(done.value, self._encoder[0].start))
            self._encoder = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def draw(self) -> Draw | None:
        """Return what a device needs to choose the next token, unless the host must see the logits."""
        return self.sampler.draw() if self.guide is None and self.top_logprobs is None else None

    def extend(self, result: np.ndarray | int) -> Token:
        """Take the next token, from its logits or as the device drew it. The caller reports it."""
        if isinstance(result, int):
            token, scores = result, None
        else:
            token = self.sampler.choose(self.guide.restrict(result) if self.guide else result)
            scores = None if self.top_logprobs is None else logprobs(result, token, self.top_logprobs)
        self.sampler.accept(token)
        self.tokens.append(token)
        finish: FinishReason | None = None
        if token in self.stop_ids or len(self.tokens) >= self.limit:
            finish, self.ended = "stop" if token in self.stop_ids else "length", True
        elif self.guide:
            self.guide.accept(token)
        return Token(token, scores, finish)

    def fail(self, error: RequestError) -> None:
        self.ended = True
        self.report(error)
