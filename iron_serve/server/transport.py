"""What any protocol needs to deliver a Generation over HTTP."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import Response, StreamingResponse

from iron_serve.chat.events import Delta
from iron_serve.chat.generation import Generation
from iron_serve.chat.service import Service
from iron_serve.errors import RequestError

KEEP_ALIVE_SECONDS = 5.0
SSE_COMMENT = ": keep-alive\n\n"

_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


async def _loaded_service(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise RequestError("The model is still loading.", status=503, code="loading")
    return service


LoadedService = Annotated[Service, Depends(_loaded_service)]


def cancel_on_disconnect(request: Request, generation: Generation) -> None:
    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # also sent once the response is complete
            pass
        generation.cancel()

    request.scope["generations"].append(generation)  # for the metrics and the log
    task = asyncio.create_task(watch())
    _watchers.add(task)
    task.add_done_callback(_watchers.discard)


async def with_pauses(generation: Generation) -> AsyncIterator[Delta | None]:
    """Yield the deltas, and None whenever it is time to show the client that the connection is alive."""
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                delta = await anext(generation, None)
        except TimeoutError:
            yield None
            continue
        if delta is None:
            return
        yield delta


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # In ASCII, since some clients split streams at U+2028 and an error may quote half a surrogate pair.
    return Response(json.dumps(body), status, headers, "application/json")


def sse(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"


def named_sse(body: dict[str, Any]) -> str:
    return f"event: {body['type']}\n{sse(body)}"


def stream_response(frames: AsyncIterator[str], media_type: str = "text/event-stream") -> Response:
    return StreamingResponse(frames, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[-24:]
