"""One reply being generated, and what the engine reports about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from iron_serve.engine.sampling import Logprobs, Sampler, logprobs
from iron_serve.errors import RequestError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    id: int
    logprobs: Logprobs | None
    finish: FinishReason | None  # "stop" means that this token is a stop token


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply
    limit: int  # the most tokens it may reach
    stop_ids: frozenset[int]
    sampler: Sampler
    top_logprobs: int | None
    report: Callable[[Token | RequestError], None]  # called on the engine's thread, and must not block
    computed: int = 0  # how many of the tokens have their keys and values in `kv`
    kv: Any = None
    ended: bool = False  # any thread may set this to cancel

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def extend(self, logits: np.ndarray) -> None:
        token = self.sampler.sample(logits)
        self.tokens.append(token)
        finish: FinishReason | None = None
        if token in self.stop_ids or len(self.tokens) >= self.limit:
            finish, self.ended = "stop" if token in self.stop_ids else "length", True
        self.report(
            Token(token, None if self.top_logprobs is None else logprobs(logits, token, self.top_logprobs), finish)
        )

    def fail(self, error: RequestError) -> None:
        self.ended = True
        self.report(error)

    def release(self) -> None:
        """Give up the cache. If the sequence goes on, it is computed again, to the same bits."""
        self.kv, self.computed = None, 0
