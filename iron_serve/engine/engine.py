"""The engine's thread: choose work, run it, record the result."""

import logging
import threading

from iron_serve.engine.runner import Runner, Span
from iron_serve.engine.scheduler import Scheduler
from iron_serve.engine.sequence import Sequence
from iron_serve.errors import RequestError

log = logging.getLogger(__name__)

MOST_SEQUENCES = 256  # running and waiting


class Engine:
    def __init__(self, model: Runner, kv_tokens: int, most_sequences: int = MOST_SEQUENCES) -> None:
        self.model = model
        self.sequences: list[Sequence] = []
        self._scheduler = Scheduler(model.step_rows, model.logit_rows, max(kv_tokens, model.context))
        self._most_sequences = most_sequences
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue all of the sequences, or none."""
        with self._changed:
            if self._closed:
                raise _shutting_down()
            if sum(not queued.ended for queued in self.sequences) + len(sequences) > self._most_sequences:
                message = f"The queue is full: it holds {self._most_sequences} replies. Try again shortly."
                raise RequestError(message, status=429, code="queue_full")
            self.sequences = self.sequences + sequences
            self._changed.notify()

    def close(self) -> None:
        """Finish the step in progress, and fail every unfinished sequence."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._wait_for_work():
            self._step(self._scheduler.plan(self.sequences))
        for sequence in self.sequences:
            sequence.fail(_shutting_down())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._drop_ended()
            while not self.sequences and not self._closed:
                self._changed.wait()
                self._drop_ended()
            return not self._closed

    def _drop_ended(self) -> None:
        queued, self.sequences = self.sequences, []
        for sequence in queued:
            if sequence.ended:
                sequence.release()
            else:
                self.sequences.append(sequence)

    def _step(self, plan: list[tuple[Sequence, int]]) -> None:
        try:
            rows = iter(self.model.forward([self._span(sequence, count) for sequence, count in plan]))
        except Exception as error:
            _fail([sequence for sequence, _ in plan], error)
            return
        for sequence, count in plan:
            sequence.computed += count
            try:
                if not sequence.pending:
                    sequence.extend(next(rows))
            except Exception as error:
                _fail([sequence], error)

    def _span(self, sequence: Sequence, count: int) -> Span:
        if sequence.kv is None:
            sequence.kv = self.model.new_kv()
        start = sequence.computed
        tokens, ends = sequence.tokens[start : start + count], count == sequence.pending
        return Span(sequence.kv, start, tokens, int(ends), sequence.draw() if ends else None)


def _fail(sequences: list[Sequence], error: Exception) -> None:
    log.error("The engine failed", exc_info=error)
    for sequence in sequences:
        sequence.fail(RequestError(f"The engine failed: {error}", status=500, code="engine_error"))


def _shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")
