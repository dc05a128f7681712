"""POST /v1/chat/completions"""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field, field_validator

from iron_serve.chat.conversation import Conversation, Message, ToolCall
from iron_serve.chat.events import Candidate, Delta
from iron_serve.server.openai.fields import FAIL_FAST, MOST_LOGPROBS, GenerationRequest, Wire, one_or_many
from iron_serve.server.openai.replies import Json, Shape, reply, token_text
from iron_serve.server.transport import LoadedService

MOST_MESSAGES = 2048

router = APIRouter()


class TextPart(Wire):
    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind not in ("text", "refusal"):
            raise ValueError(f"parts of type {kind[:50]!r} are not supported, only text")
        return kind


class Function(Wire):
    name: str
    arguments: str | dict[str, Any] = ""

    def parsed_arguments(self) -> dict[str, Any]:
        """Arguments that are not a JSON object, as when a reply was cut short, are kept as text."""
        if isinstance(self.arguments, dict):
            return self.arguments
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(self.arguments or "{}"), dict):
                return parsed
        return {"arguments": self.arguments}


class PastCall(Wire):
    id: str = ""
    function: Function


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], FAIL_FAST, one_or_many(lambda text: {"type": "text", "text": text})] = []
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = []
    tool_call_id: str = ""

    def neutral(self) -> Message:
        calls = tuple(
            ToolCall(call.id, call.function.name, call.function.parsed_arguments()) for call in self.tool_calls
        )
        text = "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return Message(role, text, self.reasoning_content, calls, self.tool_call_id)


class TemplateOptions(Wire):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None
    preserve_thinking: bool = False


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], FAIL_FAST] = Field(min_length=1, max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] = "none"
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    def conversation(self) -> Conversation:
        asked = self.chat_template_kwargs
        thinking = self.reasoning_effort != "none" if asked.enable_thinking is None else asked.enable_thinking
        return Conversation([message.neutral() for message in self.messages], thinking, asked.preserve_thinking)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request, service: LoadedService) -> Response:
    service.check_name(body.model)
    options = body.options(body.top_logprobs if body.logprobs or body.top_logprobs else None)
    return await reply(request, body, service.name, await service.generate([body.conversation()], options), SHAPE)


def _whole(delta: Delta) -> Json:
    return {"message": {"role": "assistant", "content": delta.text} | _texts(delta), "logprobs": _logprobs(delta)}


def _chunk(delta: Delta) -> Json:
    return {"delta": _texts(delta), "logprobs": _logprobs(delta)}


def _texts(delta: Delta) -> Json:
    return {key: text for key, text in (("content", delta.text), ("reasoning_content", delta.reasoning)) if text}


def _logprobs(delta: Delta) -> Json | None:
    content = [_candidate(token.chosen) | {"top_logprobs": list(map(_candidate, token.top))} for token in delta.scored]
    return {"content": content} if content else None


def _candidate(candidate: Candidate) -> Json:
    return {"token": token_text(candidate), "logprob": candidate.logprob, "bytes": list(candidate.spelling)}


SHAPE = Shape(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    _whole,
    _chunk,
    {"delta": {"role": "assistant", "content": ""}},
)
