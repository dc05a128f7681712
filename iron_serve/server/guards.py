"""Refuse, before any work, requests that a web page could have forged and bodies that are too large."""

import re
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from iron_serve.errors import RequestError
from iron_serve.server.errors import error_response

MOST_BODY_BYTES = 16 * 2**20
LOOPBACK = r"(?i:localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
LOOPBACK_ORIGIN = rf"[a-z][a-z0-9+.-]*://{LOOPBACK}"


@dataclass(frozen=True)
class Access:
    """Who may call, besides programs and pages on this machine."""

    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # "*" in either allows all

    def check(self, host: str | None, origin: str | None) -> None:
        # A page that rebinds its own DNS name to this machine sends no foreign Origin, only a foreign Host.
        if (
            host
            and not re.fullmatch(LOOPBACK, host)
            and {"*", re.sub(r":\d+$", "", host.lower())}.isdisjoint(self.hosts)
        ):
            raise RequestError(
                f"The host {host!r} is not allowed. See --allow-host.", status=403, code="host_not_allowed"
            )
        if origin and not re.fullmatch(LOOPBACK_ORIGIN, origin) and {"*", origin}.isdisjoint(self.origins):
            message = f"The origin {origin!r} is not allowed. See --allow-origin."
            raise RequestError(message, status=403, code="origin_not_allowed")


class Guards:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = MutableHeaders(scope=scope), 0
        try:
            self._access.check(headers.get("host"), headers.get("origin"))
        except RequestError as error:
            return await error_response(scope["path"], error)(scope, receive, send)
        headers["content-type"] = "application/json"  # every body is, though `curl -d` calls it a form

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if max(received, int(headers.get("content-length", 0))) > MOST_BODY_BYTES:
                raise HTTPException(413, f"The request body is larger than {MOST_BODY_BYTES >> 20} MiB.")
            return message

        return await self._app(scope, receive_within_limit, send)
