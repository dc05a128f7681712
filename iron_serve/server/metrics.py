"""GET /metrics, and a log line for each request. Neither ever holds what a user or the model wrote."""

import logging
import time
from collections.abc import Callable, Iterator

import psutil
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from iron_serve.chat.generation import Generation
from iron_serve.chat.service import Service

log = logging.getLogger(__name__)

POLLED = ("/health", "/metrics", "/page/")  # not worth a line unless they fail
MOST_LOGGED = 3  # of a request's generations: a long recording has one for each window
SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


def install(app: FastAPI) -> None:
    registry = CollectorRegistry()
    registry.register(_EngineState(lambda: app.state.service))
    app.add_middleware(_Observer, registry)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Observer:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter("iron_serve_requests", "By route and status", ["route", "status"], registry=registry)
        self._tokens = Counter("iron_serve_tokens", "Of prompts, cached, and generated", ["kind"], registry=registry)
        self._first_token, self._per_token = (
            Histogram(f"iron_serve_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in (("first_token", "Wait for a reply's first token"), ("per_token", "A reply's mean"))
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = 500, time.perf_counter()
        generations: list[Generation] = scope.setdefault("generations", [])

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            route = getattr(scope.get("route"), "path", "(no route)")  # its pattern, since a path is the client's text
            self._requests.labels(route, status).inc()
            facts = [f"{time.perf_counter() - started:.2f} s", *[*map(self._account, generations)][:MOST_LOGGED]]
            if status >= 400 or not route.startswith(POLLED):
                log.info("%s %s %d: %s", scope["method"], route, status, "; ".join(facts))

    def _account(self, generation: Generation) -> str:
        prompt, cached, made = generation.prompt_tokens, generation.cached_tokens, generation.completion_tokens
        for kind, count in ("prompt", prompt), ("cached", cached), ("generated", made):
            self._tokens.labels(kind).inc(count)
        read, written = f"{prompt} prompt tokens ({cached} cached)", f"{made} generated"
        if made:
            self._first_token.observe(generation.first_token_at - generation.started)
            read += f" at {generation.prefill_rate:.0f} tok/s"
        if generation.decode_rate:
            self._per_token.observe(len(generation.sequences) / generation.decode_rate)
            written += f" at {generation.decode_rate:.1f} tok/s"
        return f"{read}, {written}{'' if generation.finished else ', cut short'}"


class _EngineState(Collector):
    def __init__(self, service: Callable[[], Service | None]) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("iron_serve_memory_bytes", "Resident", psutil.Process().memory_info().rss)
        if (service := self._service()) is None:
            return
        engine, drafter = service.engine, service.engine.drafter
        yield GaugeMetricFamily("iron_serve_loaded", "0 while the model is unloaded", engine.loaded)
        yield GaugeMetricFamily("iron_serve_sequences", "Replies running or waiting", len(engine.sequences))
        yield GaugeMetricFamily("iron_serve_waiting", "Replies queued", sum(s.kv is None for s in engine.sequences))
        yield GaugeMetricFamily(
            "iron_serve_cache_bytes", "Of the prefix cache", engine.cache.size if engine.cache else 0
        )
        yield CounterMetricFamily("iron_serve_drafted", "Tokens guessed", drafter.drafted if drafter else 0)
        yield CounterMetricFamily("iron_serve_drafts_accepted", "Right guesses", drafter.accepted if drafter else 0)
