"""POST /api/chat and /api/generate"""

import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from iron_serve.chat.conversation import Json
from iron_serve.chat.events import Delta, Piece, merged
from iron_serve.chat.generation import Generation
from iron_serve.chat.service import Service
from iron_serve.errors import RequestError
from iron_serve.server import transport
from iron_serve.server.errors import ollama_error
from iron_serve.server.logprobs import scored_tokens
from iron_serve.server.ollama.fields import ChatRequest, GenerateRequest
from iron_serve.server.transport import LoadedService

Spelling = Callable[[Delta], Json]

router = APIRouter()


@router.post("/api/chat")
async def chat(body: ChatRequest, request: Request, service: LoadedService) -> Response:
    return await _reply(body, request, service, _as_message)


@router.post("/api/generate")
async def generate(body: GenerateRequest, request: Request, service: LoadedService) -> Response:
    return await _reply(body, request, service, _as_response)


async def _reply(body: ChatRequest | GenerateRequest, request: Request, service: Service, spell: Spelling) -> Response:
    service.check_name(body.model)

    def line(delta: Delta) -> Json:
        logprobs = {"logprobs": scored_tokens(delta)} if delta.scored else {}
        head = {"model": body.model or service.name, "created_at": datetime.now(UTC).isoformat()}
        return head | spell(delta) | logprobs | {"done": False}

    if (prompt := body.neutral()) is None:  # how clients ask for a model to be loaded
        return transport.json_response(line(Delta(0)) | {"done": True, "done_reason": "load"})
    generation = await service.generate([prompt], body.neutral_options())
    transport.cancel_on_disconnect(request, generation)
    if body.stream:
        lines = (f"{json.dumps(item)}\n" async for item in _lines(generation, line))
        return transport.stream_response(lines, "application/x-ndjson")
    [whole] = await generation.whole()
    return transport.json_response(line(whole) | _ending(whole, generation))


async def _lines(generation: Generation, line: Spelling) -> AsyncIterator[Json]:
    call: list[Piece] = []  # Ollama sends a call only when it is whole
    try:
        async for delta in transport.with_pauses(generation):
            if delta is None:
                yield line(Delta(0))
                continue
            pieces = [piece for piece in delta.pieces if piece.kind != "call"]
            for piece in delta.calls:
                call = [] if piece.opens else call
                call.append(piece)
                pieces += merged(call) if piece.closes else ()
            if delta.pieces or delta.scored:  # an empty line shows life during a long call
                yield line(replace(delta, pieces=tuple(pieces)))
            if delta.finish:
                yield line(Delta(0)) | _ending(delta, generation)
    except RequestError as error:
        yield ollama_error(error)


def _as_message(delta: Delta) -> Json:
    calls = [
        {"id": transport.new_id("call_"), "function": {"index": c.index, "name": c.name, "arguments": c.arguments()}}
        for c in delta.calls
        if c.closes
    ]
    message = {"role": "assistant", "content": delta.text} | _thinking(delta)
    return {"message": message | ({"tool_calls": calls} if calls else {})}


def _as_response(delta: Delta) -> Json:
    return {"response": delta.text} | _thinking(delta)


def _thinking(delta: Delta) -> Json:
    return {"thinking": delta.reasoning} if delta.reasoning else {}


def _ending(last: Delta, generation: Generation) -> Json:
    start, first, end = (round(t * 1e9) for t in (generation.started, generation.first_token_at, time.perf_counter()))
    return {
        "done": True,
        "done_reason": "length" if last.finish == "length" else "stop",
        "total_duration": end - start,
        "load_duration": 0,
        "prompt_eval_count": generation.prompt_tokens,
        "prompt_eval_cached_count": generation.cached_tokens,
        "prompt_eval_duration": first - start,
        "eval_count": generation.completion_tokens,
        "eval_duration": end - first,
    }
