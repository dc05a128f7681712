"""One step of the engine: choose work, run it, record the result."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from iron_serve.engine.drafting import Drafter
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.engine.runner import Runner, Span
from iron_serve.engine.scheduler import Scheduler, follows
from iron_serve.engine.sequence import Sequence, Token
from iron_serve.errors import RequestError
from iron_serve.kernels.attention import PAGE

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, model: Runner, kv_tokens: int, cache: PrefixCache | None, drafter: Drafter | None) -> None:
        self._model, self._cache, self._drafter = model, cache, drafter if model.checks_drafts else None
        self._scheduler = Scheduler(model.step_rows, model.logit_rows, max(kv_tokens, model.context))

    def step(self, sequences: list[Sequence]) -> None:
        running = self._admit([sequence for sequence in sequences if not sequence.ended])
        if encoding := next((sequence for sequence in running if sequence.awaits_media), None):
            with _failing([encoding]):
                encoding.encode_a_slice()
        if plan := self._scheduler.plan([s for s in running if not s.awaits_media and not s.ended]):
            with _failing([sequence for sequence, _ in plan]):
                self._run(plan)

    def release(self, sequence: Sequence) -> None:
        """Give up a sequence's KV. If it goes on, what the cache has lost is computed again, to the same bits."""
        self._remember(sequence)
        if self._drafter:
            self._drafter.forget(sequence)
        sequence.kv, sequence.computed, sequence.row = None, 0, None

    def _admit(self, sequences: list[Sequence]) -> list[Sequence]:
        count = self._scheduler.running(sequences)
        for sequence in sequences[count:]:
            self.release(sequence)
        running = [sequence for sequence in sequences[:count] if sequence.kv is not None]
        for sequence in sequences[:count]:
            if sequence.kv is None and not (self._cache and any(follows(sequence, leader) for leader in running)):
                with _failing([sequence]):
                    self._start(sequence)
                    running.append(sequence)
        return running

    def _start(self, sequence: Sequence) -> None:
        sequence.kv = self._model.new_kv()
        if self._cache:
            sequence.computed = self._cache.restore(sequence.tokens[:-1], sequence.kv)  # the last one gives the logits
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.cached = sequence.computed

    def _run(self, plan: list[tuple[Sequence, int]]) -> None:
        started, streams = time.perf_counter(), [sequence for sequence, _ in plan]
        # Beside a prompt, rows are no longer nearly free.
        drafter = self._drafter if all(sequence.row is not None for sequence in streams) else None
        room = min(self._model.logit_rows, self._model.step_rows) - len(plan)
        drafts = drafter.draft(streams, room) if drafter else {}
        spans = [_span(sequence, count, drafts.get(sequence, [])) for sequence, count in plan]
        results, row = iter(self._model.forward(spans)), 0
        seconds = time.perf_counter() - started
        self._scheduler.record(sum(count for _, count in plan), seconds)
        taken: dict[Sequence, list[Token]] = {}
        for (sequence, count), span in zip(plan, spans, strict=True):
            with _failing([sequence]):
                taken[sequence] = self._record(sequence, count, span, list(islice(results, span.logit_rows)), row)
            row += span.logit_rows
        if drafter:
            drafter.record(len(plan), row - len(plan), sum(len(tokens[1:]) for tokens in taken.values()), seconds)
        # Only now, since a report wakes the event loop, which would take turns with the sampler for the GIL.
        for sequence, tokens in taken.items():
            with _failing([sequence]):
                for token in tokens:
                    sequence.report(token)

    def _record(
        self, sequence: Sequence, count: int, span: Span, results: list[np.ndarray | int], row: int
    ) -> list[Token]:
        """Take a token from each result for as long as the draft held."""
        in_prompt = sequence.computed < sequence.prompt_length
        sequence.computed += count
        tokens = []
        for accepted, result in enumerate(results):
            tokens.append(sequence.extend(result))
            sequence.row = row + accepted
            if sequence.ended or sequence.tokens[-1:] != span.tokens[count + accepted : count + accepted + 1]:
                break
            sequence.computed += 1
        if in_prompt or sequence.computed // PAGE > span.start // PAGE:  # before a sliding page leaves the window
            self._remember(sequence)
        return tokens

    def _remember(self, sequence: Sequence) -> None:
        if self._cache and sequence.computed:
            self._cache.store(sequence.tokens[: sequence.computed], sequence.kv, sequence.prompt_length)


def _span(sequence: Sequence, count: int, draft: list[int]) -> Span:
    start, ends = sequence.computed, count == sequence.pending
    draw = sequence.draw() if ends and not draft else None
    return Span(
        sequence.kv, start, sequence.tokens[start : start + count] + draft, ends + len(draft), draw, sequence.soft
    )


@contextmanager
def _failing(sequences: list[Sequence]) -> Iterator[None]:
    """A fault fails only the sequences that it touches."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, RequestError):
            log.exception("The engine failed")
            error = RequestError(f"The engine failed: {error}", status=500, code="engine_error")
        for sequence in sequences:
            sequence.fail(error)
