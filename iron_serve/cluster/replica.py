"""One whole server in a Ray actor. Requests reach it as calls, so it listens on no port of ours."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable

from ray import serve
from starlette.types import ASGIApp, Message, Scope

from iron_serve.errors import StartupError
from iron_serve.loading import load_service
from iron_serve.logs import start_logging
from iron_serve.server.access import Access
from iron_serve.server.app import create_app
from iron_serve.settings import Settings

log = logging.getLogger(__name__)


def build_app(settings: Settings, access: Access) -> tuple[ASGIApp, Callable[[], None]]:
    """Return the server, and what ends its replies."""
    service = load_service(settings)
    return create_app(access, service), service.engine.close


class Replica:
    def __init__(self, settings: Settings, access: Access) -> None:
        start_logging()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._exchanges: set[asyncio.Future[None]] = set()  # the event loop holds its tasks only weakly
        try:
            self._app, self._close = build_app(settings, access)
        except StartupError as error:
            raise StartupError(f"on {socket.gethostname()}: {error}") from None
        log.info("Replica %s is process %d on %s", self._name, os.getpid(), socket.gethostname())

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yield the response's ASGI messages, as many at once as are ready. Cancelling this disconnects the client."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        gone = asyncio.Event()

        async def receive() -> Message:
            if not incoming.empty():
                return incoming.get_nowait()
            await gone.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"x-replica", self._name.encode())]}
            outgoing.put_nowait(message)

        exchange = asyncio.ensure_future(self._app(scope, receive, send))
        self._exchanges.add(exchange)
        exchange.add_done_callback(self._exchanges.discard)
        exchange.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                ready = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                yield [message for message in ready if message]
                if ready[-1] is None:
                    return
        finally:
            gone.set()
