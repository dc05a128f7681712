"""The request of POST /v1/messages."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, AliasPath, Field, model_validator

from iron_serve.chat.conversation import Conversation, Json, Message, Options, Part, Tool, ToolCall, ToolChoice
from iron_serve.media.attachment import Attachment
from iron_serve.server.wire import (
    FAIL_FAST,
    MOST_MESSAGES,
    MOST_TOOLS,
    TEXT_AS_PART,
    THINKING_BUDGETS,
    Effort,
    SamplingFields,
    Stops,
    Thinking,
    Wire,
    log_skipped,
    only,
    placed,
)

CONTENT_TYPES = ("text", "image", "tool_reference")
BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code's changes with each request, which would defeat the cache


class Source(Wire):
    not_offered = {"file_id": ()}

    data: str = Field("", validation_alias=AliasChoices("data", "url"))


class ContentBlock(Wire):
    type: Annotated[str, only(*CONTENT_TYPES)]
    text: str = ""
    tool_name: str = ""
    source: Source = Source()

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        return self.required("text", self.type == "text")

    def neutral(self, place: str) -> Part:
        if self.type == "image":
            return Attachment.from_text("image", self.source.data, place)
        return f"The tool {self.tool_name} is now available." if self.type == "tool_reference" else self.text


Content = Annotated[list[ContentBlock], FAIL_FAST, TEXT_AS_PART]


class Block(ContentBlock):
    type: Annotated[str, only(*CONTENT_TYPES, "thinking", "redacted_thinking", "tool_use", "tool_result")]
    thinking: str = ""
    id: str = Field("", validation_alias=AliasChoices("tool_use_id", "id"))
    name: str = ""
    input: Json = {}
    content: Content = []
    is_error: bool = False

    def result(self, place: str) -> Message:
        parts = tuple(block.neutral(at) for block, at in placed(self.content, f"{place}.content"))
        return Message("tool", ("Error:", *parts) if self.is_error else parts, tool_call_id=self.id)


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], FAIL_FAST, TEXT_AS_PART]

    def neutral(self, place: str) -> list[Message]:
        blocks = list(placed(self.content, f"{place}.content"))
        results = [block.result(at) for block, at in blocks if block.type == "tool_result"]
        parts = tuple(block.neutral(at) for block, at in blocks if block.type in CONTENT_TYPES)
        calls = tuple(ToolCall(block.id, block.name, block.input) for block in self.content if block.type == "tool_use")
        message = Message(self.role, parts, "".join(block.thinking for block in self.content), calls)
        return results if results and not parts else [*results, message]


class Offer(Wire):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}


class Choice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def neutral(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)


class Format(Wire):
    type: Literal["json_schema"]
    shape: Json = Field(validation_alias="schema")


class MessagesRequest(SamplingFields):
    not_offered = {"mcp_servers": ([],), "container": (), "chat_template": (), "chat_template_kwargs": ({},)}

    model: str | None = None
    messages: Annotated[list[Turn], FAIL_FAST] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Content = []
    tools: Annotated[list[Offer], FAIL_FAST] = Field([], max_length=MOST_TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking(type="disabled")
    effort: Effort | None = Field(None, validation_alias=AliasPath("output_config", "effort"))
    format: Format | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    stream: bool = False

    def conversation(self) -> Conversation:
        log_skipped([tool.type for tool in self.tools if tool.type != "custom"])
        tools = tuple(Tool(t.name, t.description, t.input_schema) for t in self.tools if t.type == "custom")
        system = tuple(_without_billing(block.neutral(at)) for block, at in placed(self.system, "system"))
        messages = [Message("system", system)] if any(system) else []
        messages += [message for turn, at in placed(self.messages, "messages") for message in turn.neutral(at)]
        return Conversation(messages, self.thinking.type != "disabled", tools=tools, continues=True)

    def options(self) -> Options:
        budget = self.thinking.budget_tokens
        return Options(
            self.sampling(),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            tool_choice=self.tool_choice.neutral(),
            schema=self.format.shape if self.format else None,
            thinking_budget=THINKING_BUDGETS.get(self.effort) if budget is None else budget,
        )


def _without_billing(part: Part) -> Part:
    return part.partition("\n")[2] if isinstance(part, str) and part.startswith(BILLING_HEADER) else part
