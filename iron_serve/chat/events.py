"""What every wire protocol translates a reply from."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from pydantic_core import from_json

from iron_serve.chat.conversation import Json

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Candidate:
    spelling: bytes  # may be part of a character
    logprob: float


@dataclass(frozen=True)
class ScoredToken:
    chosen: Candidate
    top: list[Candidate]
    offset: int  # in characters of the reply's text


@dataclass(frozen=True)
class Piece:
    """Some of the answer, of a thought, or of one call's arguments as JSON."""

    kind: Literal["text", "reasoning", "call"]
    text: str
    name: str = ""  # the rest is for calls only
    index: int = 0
    opens: bool = False
    closes: bool = False  # a call that is cut short never closes

    @property
    def block(self) -> tuple[str, int]:
        """Neighbouring pieces that agree in this belong together."""
        return self.kind, self.index

    def arguments(self) -> Json:
        """Return a whole call's arguments; of one that was cut short, those that it finished."""
        with suppress(ValueError):
            return from_json(self.text, allow_partial=True)
        return {"arguments": self.text}  # nested too deep


def merged(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    runs = (list(run) for _, run in groupby(pieces, lambda piece: piece.block))
    return tuple(replace(run[0], text="".join(piece.text for piece in run), closes=run[-1].closes) for run in runs)


@dataclass(frozen=True)
class Delta:
    """The next part of one choice. A whole choice is its deltas joined."""

    choice: int
    pieces: tuple[Piece, ...] = ()
    scored: tuple[ScoredToken, ...] = ()
    finish: Finish | None = None
    stop_string: str | None = None  # the one that ended the reply

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        pieces = merged(piece for delta in deltas for piece in delta.pieces)
        return replace(deltas[-1], pieces=pieces, scored=tuple(token for delta in deltas for token in delta.scored))

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == "reasoning")

    @property
    def calls(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.kind == "call"]
