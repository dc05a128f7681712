"""All that the scheduler knows of a model, on any device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from iron_serve.engine.kv import PageList
from iron_serve.engine.sampling import Draw


@dataclass(frozen=True)
class Span:
    """Tokens that continue one sequence."""

    kv: list[PageList]  # holds the positions before `start`; whatever it has from there on is to be overwritten
    start: int
    tokens: Sequence[int]
    logit_rows: int  # how many of the last tokens need logits
    draw: Draw | None = None  # if given, a device may sample the one row itself
    soft: Mapping[int, np.ndarray] = field(default_factory=dict)  # by position: embeddings that replace the token's


def cover(spans: Sequence[Span], context: int, logit_rows: int) -> None:
    """Check a step, and give its spans their pages."""
    if any(span.start + len(span.tokens) > context for span in spans):
        raise ValueError("a span passes the end of the context")
    if sum(span.logit_rows for span in spans) > logit_rows:
        raise ValueError("a step wants more logits than its buffer holds")
    for span in spans:
        for pages in span.kv:
            pages.cover(span.start, span.start + len(span.tokens))


class Runner(Protocol):
    vocabulary: int
    context: int
    step_rows: int  # the most tokens in a step
    logit_rows: int  # the most of them that may want logits
    checks_drafts: bool  # whether a few more rows in a step cost next to nothing

    def new_kv(self) -> list[PageList]: ...

    def forward(self, spans: Sequence[Span]) -> Iterable[np.ndarray | int]:
        """Return each wanted row's logits, valid until the next call, or the token drawn from them.

        The spans' pages are complete on return, so the prefix cache can hand them to another sequence.
        """
        ...


@runtime_checkable
class DraftChecker(Runner, Protocol):
    def final_states(self, rows: int) -> np.ndarray:
        """Return the normalised hidden states behind the first rows of the last step's logits."""
        ...
