"""POST /v1/chat/completions"""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, AliasPath, BeforeValidator, ConfigDict, Field, model_validator

from iron_serve.chat.conversation import Conversation, Json, Message, Options, ToolCall
from iron_serve.chat.events import Delta, Piece
from iron_serve.server.logprobs import scored_tokens
from iron_serve.server.openai.fields import Choice, ChoiceOrWord, FunctionTool, GenerationRequest
from iron_serve.server.openai.parts import ContentPart
from iron_serve.server.openai.replies import Shape, reply
from iron_serve.server.transport import LoadedService, new_id
from iron_serve.server.wire import (
    FAIL_FAST,
    MOST_MESSAGES,
    MOST_TOOLS,
    TEXT_AS_PART,
    THINKING_BUDGETS,
    Effort,
    LogprobFields,
    Thinking,
    Wire,
    placed,
)

router = APIRouter()


class CalledFunction(Wire):
    name: str
    arguments: str | Json = ""


class PastCall(Wire):
    id: str = ""
    function: CalledFunction

    def neutral(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class ChatMessage(Wire):
    not_offered = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], FAIL_FAST, TEXT_AS_PART] = []
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = []
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        return self.required("content", self.role == "user")

    def neutral(self, place: str) -> Message:
        role = "system" if self.role == "developer" else self.role
        parts = tuple(part.neutral(at) for part, at in placed(self.content, f"{place}.content"))
        calls = tuple(call.neutral() for call in self.tool_calls)
        return Message(
            role, parts, self.reasoning_content, calls, self.tool_call_id, self.name if role == "tool" else ""
        )


class TemplateOptions(Wire):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None
    preserve_thinking: bool = False


def _switch_as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class ChatRequest(GenerationRequest, LogprobFields):
    messages: Annotated[list[ChatMessage], FAIL_FAST] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: Annotated[list[FunctionTool], FAIL_FAST] = Field([], max_length=MOST_TOOLS)
    tool_choice: ChoiceOrWord = Choice()
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    thinking: Annotated[Thinking | None, BeforeValidator(_switch_as_thinking)] = Field(
        None, validation_alias=AliasChoices("thinking", "think", "enable_thinking", AliasPath("reasoning", "enabled"))
    )
    thinking_budget: int | None = Field(
        None,
        ge=0,
        validation_alias=AliasChoices(
            "thinking_budget", "thinking_budget_tokens", AliasPath("reasoning", "max_tokens")
        ),
    )
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    def conversation(self) -> Conversation:
        asked = self.chat_template_kwargs
        thinking = self.thinking.type != "disabled" if self.thinking else self.reasoning_effort not in (None, "none")
        return Conversation(
            [message.neutral(at) for message, at in placed(self.messages, "messages")],
            thinking if asked.enable_thinking is None else asked.enable_thinking,
            asked.preserve_thinking,
            tuple(tool.neutral() for tool in self.tools),
        )

    def chat_options(self) -> Options:
        asked = self.thinking.budget_tokens if self.thinking else None
        budgets = self.thinking_budget, asked, THINKING_BUDGETS.get(self.reasoning_effort)
        return replace(
            self.options(self.alternatives()),
            tool_choice=self.tool_choice.neutral(self.parallel_tool_calls),
            thinking_budget=next((budget for budget in budgets if budget is not None), None),
        )


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request, service: LoadedService) -> Response:
    service.check_name(body.model)
    generation = await service.generate([body.conversation()], body.chat_options())
    return await reply(request, body, service.name, generation, SHAPE)


def _whole(delta: Delta) -> Json:
    message = {"role": "assistant", "content": None if delta.calls else ""} | _said(
        delta, list(map(_call, delta.calls))
    )
    return {"message": message, "logprobs": _logprobs(delta)}


def _chunk(delta: Delta) -> Json:
    calls = [{"index": piece.index} | _call(piece) for piece in delta.calls]
    return {"delta": _said(delta, calls), "logprobs": _logprobs(delta)}


def _said(delta: Delta, calls: list[Json]) -> Json:
    fields = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


def _call(piece: Piece) -> Json:
    if not piece.opens:
        return {"function": {"arguments": piece.text}}
    return {"id": new_id("call_"), "type": "function", "function": {"name": piece.name, "arguments": piece.text}}


def _logprobs(delta: Delta) -> Json | None:
    return {"content": scored_tokens(delta)} if delta.scored else None


SHAPE = Shape(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    _whole,
    _chunk,
    {"delta": {"role": "assistant", "content": ""}},
)
