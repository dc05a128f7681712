"""What every wire protocol translates a reply from."""

from collections.abc import Sequence
from dataclasses import dataclass

from iron_serve.engine.sequence import FinishReason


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
class Delta:
    """The next part of one choice. A whole choice is its deltas joined."""

    choice: int
    text: str = ""
    reasoning: str = ""
    scored: tuple[ScoredToken, ...] = ()
    finish: FinishReason | None = None

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        text, reasoning = "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)
        return cls(deltas[0].choice, text, reasoning, tuple(s for d in deltas for s in d.scored), deltas[-1].finish)
