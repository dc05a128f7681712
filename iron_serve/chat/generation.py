"""One request's replies, carried from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable

from iron_serve.chat.events import Delta
from iron_serve.chat.grammar.guide import ReplyGuide
from iron_serve.chat.reader import ReplyReader
from iron_serve.engine.sequence import Sequence, Token
from iron_serve.errors import RequestError


class Generation:
    """An async iterator of deltas, which raises RequestError if the engine fails. Waiting on it is safe to time out."""

    def __init__(self, prompt_tokens: int, choices_per_prompt: int) -> None:
        self.prompt_tokens, self.completion_tokens, self.reasoning_tokens = prompt_tokens, 0, 0
        self.started = self.first_token_at = time.perf_counter()
        self.sequences: list[Sequence] = []
        self._choices = choices_per_prompt
        self._readers: dict[int, ReplyReader] = {}  # of the choices that have not finished
        self._reports = asyncio.Queue[tuple[int, Token | RequestError]]()

    @property
    def cached_tokens(self) -> int:
        """How many of the prompts' tokens no choice had to compute."""
        cached = [sequence.cached for sequence in self.sequences]
        return sum(min(cached[first : first + self._choices]) for first in range(0, len(cached), self._choices))

    def add(self, reader: ReplyReader, make: Callable[[Callable[[Token | RequestError], None]], Sequence]) -> None:
        """Add a choice. `make` builds its sequence around the function that it must report to."""
        choice, loop = len(self.sequences), asyncio.get_running_loop()

        def report(event: Token | RequestError) -> None:
            loop.call_soon_threadsafe(self._reports.put_nowait, (choice, event))

        self._readers[choice] = reader
        self.sequences.append(make(report))

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.ended = True
        self._reports.put_nowait((0, RequestError("The client closed the request.", status=499)))

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Delta:
        while self._readers:
            choice, event = await self._reports.get()
            try:
                delta = self._read(choice, event)
            except RequestError:
                self.cancel()
                raise
            if delta != Delta(choice):
                return delta
        raise StopAsyncIteration

    def _read(self, choice: int, event: Token | RequestError) -> Delta:
        if isinstance(event, RequestError):
            raise event
        if choice not in self._readers:  # the engine runs a little past a stop string
            return Delta(choice)
        sequence = self.sequences[choice]
        if event.finish and isinstance(sequence.guide, ReplyGuide):
            sequence.guide.check()
        if not self.completion_tokens:
            self.first_token_at = time.perf_counter()
        self.completion_tokens += 1
        delta = self._readers[choice].read(event)
        self.reasoning_tokens += self._readers[choice].in_thought
        if delta.finish:
            sequence.ended = True
            del self._readers[choice]
        return delta

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return each choice in one piece."""
        parts: list[list[Delta]] = [[] for _ in self.sequences]
        async for delta in self:
            parts[delta.choice].append(delta)
        return [Delta.join(deltas) for deltas in parts]
