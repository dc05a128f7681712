"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response

from iron_serve.chat.conversation import Json
from iron_serve.chat.events import Delta, Piece
from iron_serve.chat.generation import Generation
from iron_serve.errors import RequestError
from iron_serve.server import transport
from iron_serve.server.anthropic.fields import MessagesRequest
from iron_serve.server.blocks import Closed, Grown, Opened, blocks
from iron_serve.server.errors import anthropic_error
from iron_serve.server.transport import LoadedService, named_sse, new_id

SIGNATURE = "unsigned"  # some clients drop a thought that has none; it is never checked
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}

router = APIRouter()


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesRequest, service: LoadedService) -> Json:
    service.check_name(body.model)
    return {"input_tokens": await service.count(body.conversation())}


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request, service: LoadedService) -> Response:
    service.check_name(body.model)
    generation = await service.generate([body.conversation()], body.options())
    transport.cancel_on_disconnect(request, generation)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}
    if body.stream:
        return transport.stream_response(_frames(head, generation))
    [whole] = await generation.whole()
    content = [_block(piece, whole=True) for piece in whole.pieces]
    return transport.json_response(head | {"content": content, "usage": _usage(generation)} | _ending(whole))


async def _frames(head: Json, generation: Generation) -> AsyncIterator[str]:
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
    yield named_sse({"type": "message_start", "message": head | empty})
    try:
        async for step in blocks(generation):
            match step:
                case Opened(index, first):
                    block = _block(first, whole=False)
                    yield named_sse({"type": "content_block_start", "index": index, "content_block": block})
                case Grown(index, piece):
                    yield _delta(index, *DELTAS[piece.kind], piece.text)
                case Closed(index, whole):
                    if whole.kind == "reasoning":
                        yield _delta(index, "signature_delta", "signature", SIGNATURE)
                    yield named_sse({"type": "content_block_stop", "index": index})
                case Delta():
                    yield named_sse({"type": "message_delta", "delta": _ending(step), "usage": _usage(generation)})
                    yield named_sse({"type": "message_stop"})
                case None:
                    yield transport.SSE_COMMENT + named_sse({"type": "ping"})
    except RequestError as error:
        yield named_sse(anthropic_error(error))


def _block(piece: Piece, whole: bool) -> Json:
    """Return the piece as a block, or the empty block that its stream starts with."""
    if piece.kind == "call":
        arguments = piece.arguments() if whole else {}
        return {"type": "tool_use", "id": new_id("toolu_"), "name": piece.name, "input": arguments}
    text = piece.text if whole else ""
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if whole else ""}
    return {"type": "text", "text": text}


def _delta(index: int, kind: str, field: str, text: str) -> str:
    return named_sse({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: text}})


def _ending(last: Delta) -> Json:
    reason = "stop_sequence" if last.stop_string else STOP_REASONS[last.finish or "stop"]
    return {"stop_reason": reason, "stop_sequence": last.stop_string}


def _usage(generation: Generation) -> Json:
    """Here, unlike in OpenAI's API, the input tokens leave out the cached ones."""
    cached = generation.cached_tokens
    return {
        "input_tokens": generation.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.completion_tokens,
    }
