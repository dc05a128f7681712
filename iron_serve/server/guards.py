"""Refuse, before any work, requests from the wrong place or without the key, and bodies too large or too deep."""

from collections.abc import Callable

import numpy as np
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from iron_serve.errors import RequestError
from iron_serve.server.access import LOOPBACK_ORIGIN, Access
from iron_serve.server.errors import error_response

MOST_BODY_BYTES = 48 * 2**20  # holds a file of 32 MiB in base64
DEEPEST_BODY = 160
MOST_CONTAINERS = 500_000  # each costs far more to parse and check than the bytes that spell it
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def install(app: FastAPI, access: Access) -> None:
    """The last one added runs first. The key comes after CORS, so that preflights pass and a page can read a 401."""
    app.add_middleware(_LimitBody)
    app.add_middleware(_Check, access.check_key)
    methods = ["GET", "POST"]
    app.add_middleware(CORSMiddleware, access.origins, methods, ["*"], allow_origin_regex=LOOPBACK_ORIGIN)
    app.add_middleware(_Check, lambda _, headers: access.check_place(headers.get("host"), headers.get("origin")))


class _Check:
    def __init__(self, app: ASGIApp, check: Callable[[str, Headers], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope["path"], Headers(scope=scope))
        except RequestError as error:
            return await error_response(scope["path"], error)(scope, receive, send)
        return await self._app(scope, receive, send)


class _LimitBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = MutableHeaders(scope=scope), bytearray()
        is_json = not headers.get("content-type", "").startswith("multipart/")
        if is_json:
            headers["content-type"] = "application/json"  # though `curl -d` calls it a form

        async def receive_within_limits() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if max(len(body), int(headers.get("content-length", 0))) > MOST_BODY_BYTES:
                raise HTTPException(413, f"The request body is larger than {MOST_BODY_BYTES >> 20} MiB.")
            if not message.get("more_body"):
                if is_json:
                    _check_structure(bytes(body))
                body.clear()
            return message

        return await self._app(scope, receive_within_limits, send)


def _check_structure(body: bytes) -> None:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    if len(brackets) > 2 * MOST_CONTAINERS:
        raise HTTPException(413, f"The request body has more than {MOST_CONTAINERS} arrays and objects.")
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(np.where(opens, 1, -1)).max(initial=0) > DEEPEST_BODY:
        raise HTTPException(400, f"The request body nests more than {DEEPEST_BODY} deep.")
