"""Time the engine on the workloads that users wait for."""

import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from iron_serve.engine.engine import Engine
from iron_serve.engine.sampling import Sampler, Sampling
from iron_serve.engine.sequence import Sequence, Token
from iron_serve.errors import RequestError, StartupError

SHORT, PROMPT, LONG, REPLY, STREAMS = 30, 1000, 8000, 48, 8


@dataclass
class _Reply:
    times: list[float] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)
    error: RequestError | None = None

    def report(self, event: Token | RequestError) -> None:
        self.times.append(time.perf_counter())
        self.error = event if isinstance(event, RequestError) else None
        if isinstance(event, RequestError) or event.finish:
            self.done.set()


class Benchmark:
    """Prompts are random tokens, and replies are sampled as Gemma's defaults say. Give it an engine with no drafter."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._rng = engine, np.random.default_rng()

    def rates(self, rounds: int) -> Iterator[tuple[str, str, float]]:
        """Yield each workload's name, what it is, and its tokens a second. Prompts are cut to fit the context."""
        room = self._engine.model.context - REPLY
        if room < SHORT:
            raise StartupError(f"the benchmark needs a context of {SHORT + REPLY} or more")
        medium, long = min(PROMPT, room), min(LONG, room)
        shorts = [self._run(1, SHORT, REPLY) for _ in range(rounds)]
        yield "short", f"first token of a {SHORT}-token prompt", statistics.median(run[0] for run in shorts)
        yield "decode", "one stream, no drafts", statistics.median(run[1] for run in shorts)
        yield "prefill", f"{medium} tokens", statistics.median(self._run(1, medium, 2)[0] for _ in range(rounds))
        yield "streams", f"{STREAMS} at once", self._run(STREAMS, 12, REPLY)[1]
        prefill, decode = self._run(1, long, REPLY)
        yield "long_prefill", f"{long} tokens", prefill
        yield "long_decode", "after that prompt", decode

    def _run(self, streams: int, prompt_length: int, count: int) -> tuple[float, float]:
        """Return the rates of prefill and of decode."""
        replies, sequences = [_Reply() for _ in range(streams)], []
        for reply in replies:
            prompt = self._rng.integers(self._engine.model.vocabulary, size=prompt_length).tolist()
            sampler = Sampler(Sampling(top_k=64, top_p=0.95), 0, prompt)
            sequences.append(Sequence(prompt, prompt_length + count, frozenset(), sampler, None, reply.report))
        sent = time.perf_counter()
        self._engine.submit(sequences)
        for reply in replies:
            reply.done.wait()
            if reply.error:
                raise StartupError(str(reply.error))
        first, last = min(reply.times[0] for reply in replies), max(reply.times[-1] for reply in replies)
        return prompt_length / (first - sent), streams * (count - 1) / (last - first)
