"""The envelope that chat and plain completions share, whole or streamed."""

import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from fastapi import Request, Response

from iron_serve.chat.conversation import Json
from iron_serve.chat.events import Delta
from iron_serve.chat.generation import Generation
from iron_serve.errors import RequestError
from iron_serve.server import transport
from iron_serve.server.errors import openai_error
from iron_serve.server.openai.fields import GenerationRequest


@dataclass(frozen=True)
class Shape:
    """How one endpoint spells its replies."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[Delta], Json]
    chunk: Callable[[Delta], Json]
    opening: Json | None = None  # streamed for each choice before its first token


async def reply(
    request: Request, body: GenerationRequest, model: str, generation: Generation, shape: Shape
) -> Response:
    transport.cancel_on_disconnect(request, generation)
    kind = shape.chunk_object if body.stream else shape.whole_object
    head = {"id": transport.new_id(f"{shape.id_prefix}-"), "object": kind, "created": int(time.time()), "model": model}
    if body.stream:
        return stream(_events(head, generation, shape, body.stream_options.include_usage))
    choices = [_choice(delta, shape.whole(delta)) for delta in await generation.whole()]
    return transport.json_response(head | {"choices": choices, "usage": _usage(generation)})


def stream(events: AsyncIterator[str]) -> Response:
    """End the events as OpenAI does: with [DONE], or else with an error."""

    async def frames() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield event
        except RequestError as error:
            yield transport.sse(openai_error(error))
        else:
            yield "data: [DONE]\n\n"

    return transport.stream_response(frames())


async def _events(head: Json, generation: Generation, shape: Shape, include_usage: bool) -> AsyncIterator[str]:
    head = head | ({"usage": None} if include_usage else {})
    if shape.opening:
        for choice in range(len(generation.sequences)):
            yield transport.sse(head | {"choices": [_choice(Delta(choice), shape.opening)]})
    async for delta in transport.with_pauses(generation):
        chunk = delta and head | {"choices": [_choice(delta, shape.chunk(delta))]}
        yield transport.sse(chunk) if chunk else transport.SSE_COMMENT
    if include_usage:
        yield transport.sse(head | {"choices": [], "usage": _usage(generation)})


def _choice(delta: Delta, content: Json) -> Json:
    return {"index": delta.choice, "logprobs": None, **content, "finish_reason": delta.finish}


def _usage(generation: Generation) -> Json:
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
