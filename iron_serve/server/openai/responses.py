"""POST /v1/responses"""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from fastapi import APIRouter, Request, Response

from iron_serve.chat.conversation import Json
from iron_serve.chat.events import Delta, Piece
from iron_serve.chat.generation import Generation
from iron_serve.errors import RequestError
from iron_serve.server import transport
from iron_serve.server.blocks import Closed, Grown, Opened, blocks
from iron_serve.server.openai.response_fields import ResponsesRequest
from iron_serve.server.transport import LoadedService, new_id

ECHOED = ("instructions", "tools", "tool_choice", "text", "reasoning", "temperature", "top_p", "max_output_tokens")
# For each type of item: the name of the events that carry its text, and the field that has all of it.
STREAMS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}

router = APIRouter()


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request, service: LoadedService) -> Response:
    service.check_name(body.model)
    sent = await request.json()
    generation = await service.generate([body.conversation()], body.options())
    transport.cancel_on_disconnect(request, generation)
    writer = _Writer(body, sent, service.name, generation)
    if body.stream:
        return transport.stream_response(_frames(writer))
    async for _ in writer.events():
        pass
    return transport.json_response(writer.response)


class _Writer:
    """Builds the response, and tells each change to it as an event."""

    def __init__(self, body: ResponsesRequest, sent: Json, model: str, generation: Generation) -> None:
        self._generation, self._offers = generation, {offer.full_name: offer for offer in body.offers}
        self._item: Json = {}
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tools": [],
            "tool_choice": "auto",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{key: sent[key] for key in ECHOED if sent.get(key) is not None},
        }

    def status(self, name: str) -> Json:
        return {"type": name, "response": self.response}

    async def events(self) -> AsyncIterator[Json | None]:
        async for step in blocks(self._generation):
            if isinstance(step, Delta):
                yield self._finish(step)
            elif step is None:
                yield None
            else:
                for event in self._block_events(step):
                    yield event | {"output_index": step.index}

    def _block_events(self, step: Opened | Grown | Closed) -> Iterator[Json]:
        if isinstance(step, Opened):
            self._item = self._new_item(step.first)
            yield {"type": "output_item.added", "item": self._filled(None, "in_progress")}
            if "call_id" not in self._item:
                yield self._about("content_part.added", part=self._part(""))
            return
        stream, field = STREAMS[self._item["type"]]
        custom = self._item["type"] == "custom_tool_call"
        if isinstance(step, Grown):
            yield self._about(f"{stream}.delta", delta="" if custom else step.piece.text)  # if only to show life
            return
        text = step.whole.text
        if custom:  # its input is known only once the arguments around it are
            text = str(step.whole.arguments().get("input", ""))
            yield self._about(f"{stream}.delta", delta=text)
        yield self._about(
            f"{stream}.done", **{field: text}, **({"name": self._item["name"]} if step.whole.name else {})
        )
        if "call_id" not in self._item:
            yield self._about("content_part.done", part=self._part(text))
        self.response["output"].append(item := self._filled(text, "incomplete" if step.cut else "completed"))
        yield {"type": "output_item.done", "item": item}

    def _new_item(self, piece: Piece) -> Json:
        if piece.kind == "text":
            return {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        if piece.kind == "reasoning":
            return {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        offer = self._offers[piece.name]
        kind = "function_call" if offer.type == "function" else "custom_tool_call"
        namespace = {"namespace": offer.namespace} if offer.namespace else {}
        return {"id": new_id("fc_"), "type": kind, "call_id": new_id("call_"), "name": offer.name, **namespace}

    def _filled(self, text: str | None, status: str) -> Json:
        if "call_id" in self._item:
            return self._item | {"status": status, STREAMS[self._item["type"]][1]: text or ""}
        return self._item | {"status": status, "content": [] if text is None else [self._part(text)]}

    def _part(self, text: str) -> Json:
        extras: Json = {"annotations": []} if self._item["type"] == "message" else {}
        return {"type": STREAMS[self._item["type"]][0], "text": text, **extras}

    def _about(self, name: str, /, **fields: object) -> Json:
        place = {} if "call_id" in self._item else {"content_index": 0}
        logprobs: Json = {"logprobs": []} if name.startswith("output_text") else {}
        return {"type": name, "item_id": self._item["id"], **place, **logprobs, **fields}

    def _finish(self, last: Delta) -> Json:
        generation, cut = self._generation, last.finish == "length"
        self.response["usage"] = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens},
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        self.response["status"] = "incomplete" if cut else "completed"
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        return self.status(self.response["status"])


async def _frames(writer: _Writer) -> AsyncIterator[str]:
    numbers = count()

    def frame(event: Json) -> str:
        return transport.named_sse(event | {"type": f"response.{event['type']}", "sequence_number": next(numbers)})

    yield frame(writer.status("created")) + frame(writer.status("in_progress"))
    try:
        async for event in writer.events():  # a client may time events, not bytes, so a pause sends one too
            yield frame(event) if event else transport.SSE_COMMENT + frame(writer.status("in_progress"))
    except RequestError as error:
        writer.response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield frame(writer.status("failed"))
