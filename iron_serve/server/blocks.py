"""A reply as numbered blocks that open, grow and close, as Anthropic's and the Responses API stream it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from iron_serve.chat.events import Delta, Piece, merged
from iron_serve.chat.generation import Generation
from iron_serve.server.transport import with_pauses


@dataclass(frozen=True)
class Opened:
    index: int
    first: Piece


@dataclass(frozen=True)
class Grown:
    index: int
    piece: Piece


@dataclass(frozen=True)
class Closed:
    index: int
    whole: Piece
    cut: bool  # by the token limit


async def blocks(generation: Generation) -> AsyncIterator[Opened | Grown | Closed | Delta | None]:
    """Yield the blocks of the only choice, None for each pause, and at the end the delta that has the finish."""
    index = 0
    run: list[Piece] = []
    async for delta in with_pauses(generation):
        if delta is None:
            yield None
            continue
        for piece in delta.pieces:
            if run and run[0].block != piece.block:
                yield Closed(index, merged(run)[0], cut=False)
                index, run = index + 1, []
            if not run:
                yield Opened(index, piece)
            run.append(piece)
            yield Grown(index, piece)
        if delta.finish:
            if run:
                yield Closed(index, merged(run)[0], cut=delta.finish == "length" and not run[-1].closes)
            yield delta
