"""Listen on a port, and serve until told to stop."""

import asyncio
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from iron_serve.chat.service import Service
from iron_serve.errors import StartupError
from iron_serve.server.access import Access
from iron_serve.server.app import create_app

GRACE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {cause}. Choose another --port or --host") from error


def server_options(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=GRACE_SECONDS
    )


class Server(uvicorn.Server):
    """Answers at once, with 503 until `load` has returned on a thread of its own."""

    def __init__(self, access: Access, load: Callable[[], Service]) -> None:
        self._app, self._load = create_app(access), load
        self._failure: Exception | None = None
        super().__init__(server_options(self._app))

    def serve_on(self, listener: socket.socket) -> None:
        threading.Thread(target=self._become_ready, name="load", daemon=True).start()
        self.run([listener])
        if self._failure:
            raise self._failure

    def _become_ready(self) -> None:
        try:
            self._app.state.service = self._load()
        except Exception as error:
            self._failure, self.should_exit = error, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if service := self._app.state.service:
            await asyncio.to_thread(service.engine.close)  # so that open streams end with an error event
        await super().shutdown(sockets)
