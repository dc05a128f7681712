"""The engine's thread, and the queue that feeds it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from iron_serve.engine.drafting import Drafter
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.engine.runner import Runner
from iron_serve.engine.sequence import Sequence
from iron_serve.engine.stepper import Stepper
from iron_serve.errors import RequestError

log = logging.getLogger(__name__)

MOST_SEQUENCES = 256  # running and waiting


@dataclass(frozen=True)
class Idling:
    """How to free the model after some seconds without work, and how to get it back."""

    seconds: float
    unload: Callable[[], object]
    reload: Callable[[], object]


class Engine:
    def __init__(
        self,
        model: Runner,
        kv_tokens: int,
        most_sequences: int = MOST_SEQUENCES,
        cache: PrefixCache | None = None,
        drafter: Drafter | None = None,
        idling: Idling | None = None,
        device: str = "",
    ) -> None:
        self.model, self.cache, self.drafter, self.device = model, cache, drafter, device
        self._idling, self.loaded = idling, True
        self.sequences: list[Sequence] = []  # replaced, never changed, so the engine's thread reads it without the lock
        self._stepper = Stepper(model, kv_tokens, cache, drafter)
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
            if self._ensure_loaded():
                self._stepper.step(self.sequences)
            self._retire([sequence for sequence in self.sequences if sequence.ended])
        for sequence in self.sequences:
            sequence.fail(_shutting_down())

    def _wait_for_work(self) -> bool:
        if self._idling and self.loaded and not self._wait(self._idling.seconds):
            if self.cache:
                self.cache.clear()
            try:
                self._idling.unload()
            except Exception:
                log.exception("The model did not unload cleanly")
            self.loaded = False
            log.info("Unloaded the model, which has been idle")
        return self._wait(None) and not self._closed

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self.sequences) or self._closed, seconds)

    def _ensure_loaded(self) -> bool:
        if self._idling and not self.loaded:
            try:
                self._idling.reload()
                self.loaded = True
            except Exception as error:
                log.error("Cannot load the model again: %s", error)
                for sequence in self.sequences:
                    sequence.fail(RequestError(f"The model cannot be loaded again: {error}", status=503))
        return self.loaded

    def _retire(self, ended: list[Sequence]) -> None:
        for sequence in ended:
            self._stepper.release(sequence)
        with self._changed:
            self.sequences = [sequence for sequence in self.sequences if sequence not in ended]


def _shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")
