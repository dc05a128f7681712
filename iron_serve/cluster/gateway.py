"""The one address. It stands in for Ray's proxy, which cannot see a conversation in a request's body."""

import asyncio
import logging
import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI, Request
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from iron_serve.cluster.affinity import conversation_key
from iron_serve.errors import RequestError
from iron_serve.server import errors, guards
from iron_serve.server.access import Access
from iron_serve.server.run import GRACE_SECONDS, server_options

log = logging.getLogger(__name__)

FORWARDED = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers")


class Gateway(uvicorn.Server):
    def __init__(self, access: Access, replicas: DeploymentHandle) -> None:
        self._replicas = replicas
        app = FastAPI(openapi_url=None)
        app.router.default = _Forwarder(replicas)
        errors.install(app)
        guards.install(app, access)  # here too, so that what they refuse is never read or sent on
        super().__init__(server_options(app))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        with suppress(TimeoutError, RayError, RayServeException):  # so that open streams end with an error event
            await self._replicas.broadcast("close").results_async(timeout_s=GRACE_SECONDS, return_exceptions=True)
        await super().shutdown(sockets)


class _Forwarder:
    def __init__(self, replicas: DeploymentHandle) -> None:
        self._replicas = replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            body = await request.body()
            key = request.headers.get("x-session-id") or conversation_key(body) or ""
            handle = self._replicas.options(stream=True, session_id=key)
            response = handle.respond.remote({name: scope[name] for name in FORWARDED}, body)
            relay, disconnect = asyncio.create_task(_relay(response, scope, send)), asyncio.ensure_future(receive())
            try:
                await asyncio.wait([relay, disconnect], return_when=asyncio.FIRST_COMPLETED)
                if relay.done():
                    relay.result()
            finally:
                disconnect.cancel()
                if relay.cancel():
                    response.cancel()


async def _relay(response: DeploymentResponseGenerator, scope: Scope, send: Send) -> None:
    started = False
    try:
        async for messages in response:
            for message in messages:
                started = True
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    return
    except RequestCancelledError:
        return  # Ray's word for the cancellation of this task
    except BackPressureError:
        raise RequestError("Every replica is busy. Try again shortly.", status=429, code="queue_full") from None
    except (RayError, RayServeException) as error:
        log.warning("A replica failed while answering %r: %s", scope["path"], type(error).__name__)
        if not started:
            raise RequestError("The replica stopped. Try again.", status=503, code="replica_lost") from None
        # Otherwise the connection is cut, which every protocol's client reports as a failure.
