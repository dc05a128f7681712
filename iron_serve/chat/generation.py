"""One request's replies, carried from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable

from iron_serve.chat.events import Delta
from iron_serve.chat.grammar.guide import ReplyGuide
from iron_serve.chat.reader import ReplyReader
from iron_serve.engine.sequence import Sequence, Token
from iron_serve.errors import RequestError

MOST_UNREAD = 16384  # tokens; the engine waits for no reader, so one that has stopped must be let go


class Generation:
    """An async iterator of deltas, which raises RequestError if the engine fails. Waiting on it is safe to time out."""

    def __init__(self, prompt_tokens: int, choices_per_prompt: int) -> None:
        self.prompt_tokens, self.completion_tokens, self.reasoning_tokens = prompt_tokens, 0, 0
        self.started = self.first_token_at = self.last_token_at = time.perf_counter()
        self.sequences: list[Sequence] = []
        self._choices = choices_per_prompt
        self._readers: dict[int, ReplyReader] = {}  # of the choices that have not finished
        self._reports = asyncio.Queue[tuple[int, Token | RequestError]]()

    @property
    def cached_tokens(self) -> int:
        """How many of the prompts' tokens no choice had to compute."""
        cached = [sequence.cached for sequence in self.sequences]
        return sum(min(cached[first : first + self._choices]) for first in range(0, len(cached), self._choices))

    @property
    def finished(self) -> bool:
        return not self._readers

    @property
    def prefill_rate(self) -> float:
        """Tokens a second, of those that were not cached; 0 until the first reply token."""
        seconds = self.first_token_at - self.started
        return (self.prompt_tokens - self.cached_tokens) / seconds if seconds else 0

    @property
    def decode_rate(self) -> float:
        seconds = self.last_token_at - self.first_token_at
        return (self.completion_tokens - len(self.sequences)) / seconds if seconds else 0

    def add(self, reader: ReplyReader, make: Callable[[Callable[[Token | RequestError], None]], Sequence]) -> None:
        """Add a choice. `make` builds its sequence around the function that it must report to."""
        choice, loop = len(self.sequences), asyncio.get_running_loop()

        def report(event: Token | RequestError) -> None:
            loop.call_soon_threadsafe(self._receive, choice, event)

        self._readers[choice] = reader
        self.sequences.append(make(report))

    def cancel(self) -> None:
        self._end(RequestError("The client closed the request.", status=499))

    def _receive(self, choice: int, event: Token | RequestError) -> None:
        self._reports.put_nowait((choice, event))
        if self._reports.qsize() == MOST_UNREAD:
            self._end(RequestError(f"The client fell {MOST_UNREAD} tokens behind the reply.", status=408))

    def _end(self, error: RequestError) -> None:
        for sequence in self.sequences:
            sequence.ended = True
        self._reports.put_nowait((0, error))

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
        self.last_token_at = time.perf_counter()
        if not self.completion_tokens:
            self.first_token_at = self.last_token_at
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
