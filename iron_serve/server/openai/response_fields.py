"""The request of POST /v1/responses. Nothing is stored, so it must carry the whole conversation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from iron_serve.chat.conversation import Conversation, Json, Message, Options, Tool, ToolCall
from iron_serve.errors import RequestError
from iron_serve.server.openai.fields import Choice, ChoiceOrWord, Format, Named, Reasoning
from iron_serve.server.openai.parts import TEXTS, ContentPart
from iron_serve.server.wire import (
    FAIL_FAST,
    MOST_MESSAGES,
    MOST_TOOLS,
    TEXT_AS_PART,
    THINKING_BUDGETS,
    SamplingFields,
    Wire,
    log_skipped,
    one_or_many,
    only,
    placed,
)

# A custom tool takes free text, which Gemma can only give as an argument.
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
VERBOSITY = {"low": "Keep your answers brief.", "high": "Answer in full detail."}
CALLS, RESULTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")


Content = Annotated[list[ContentPart], FAIL_FAST, TEXT_AS_PART]


class Item(Named):
    type: Annotated[str, only("message", "reasoning", *CALLS, *RESULTS)] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = Field([], validation_alias=AliasChoices("content", "output"))
    summary: Content = []
    call_id: str = ""
    arguments: str = ""
    input: str = ""

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        return self.required("content", self.type == "message" and self.role == "user")

    def neutral(self, place: str) -> Message:
        if self.type == "reasoning":
            if any(part.type not in TEXTS for part in (*self.content, *self.summary)):
                raise RequestError(f"{place} is reasoning, which can hold only text.", param=place)
            return Message("assistant", reasoning="\n".join(part.text for part in self.content or self.summary))
        if self.type in CALLS:
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            return Message("assistant", tool_calls=(ToolCall(self.call_id, self.full_name, arguments),))
        field = "output" if self.type in RESULTS else "content"
        parts = tuple(part.neutral(at) for part, at in placed(self.content, f"{place}.{field}"))
        if self.type in RESULTS:
            return Message("tool", parts, tool_call_id=self.call_id)
        return Message("system" if self.role == "developer" else self.role, parts)


class CustomFormat(Wire):
    definition: str = ""


class Offer(Named):
    type: str
    description: str = ""
    parameters: Json = {}
    format: CustomFormat = CustomFormat()

    def neutral(self) -> Tool:
        if self.type == "function":
            return Tool(self.full_name, self.description, self.parameters)
        grammar = self.format.definition and f"\nThe input follows this grammar:\n{self.format.definition}"
        return Tool(self.full_name, self.description + grammar, CUSTOM_PARAMETERS)


class OfferOrNamespace(Offer):
    tools: Annotated[list[Offer], FAIL_FAST] = Field([], max_length=MOST_TOOLS)

    def flattened(self) -> Iterator[Offer]:
        if self.type != "namespace":
            yield self
        for index, tool in enumerate(self.tools):  # the first speaks for the namespace too
            description = tool.description if index else f"{self.description}\n{tool.description}".strip()
            yield tool.model_copy(update={"namespace": self.name, "description": description})


class TextOptions(Wire):
    format: Format = Format()
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponsesRequest(SamplingFields):
    not_offered = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "chat_template"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (0,)),
        "truncation": ("disabled",),
        "chat_template_kwargs": ({},),
    }

    model: str | None = None
    input: Annotated[list[Item], FAIL_FAST, one_or_many(lambda text: {"content": text})] = Field(
        min_length=1, max_length=MOST_MESSAGES
    )
    instructions: str | None = None
    tools: Annotated[list[OfferOrNamespace], FAIL_FAST] = Field([], max_length=MOST_TOOLS)
    tool_choice: ChoiceOrWord = Choice()
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False

    @cached_property
    def offers(self) -> list[Offer]:
        offers = [offer for tool in self.tools for offer in tool.flattened()]
        log_skipped([offer.type for offer in offers if offer.type not in ("function", "custom")])
        return [offer for offer in offers if offer.type in ("function", "custom")]

    def conversation(self) -> Conversation:
        messages = [Message("system", text) for text in (self.instructions, VERBOSITY.get(self.text.verbosity)) if text]
        for message in (item.neutral(at) for item, at in placed(self.input, "input")):
            last = messages[-1] if messages else None
            if last and last.role == message.role == "assistant" and not (last.parts or last.tool_calls):
                messages[-1] = replace(message, reasoning=message.reasoning or last.reasoning)  # a thought and its deed
            else:
                messages.append(message)
        thinking = self.reasoning.effort not in (None, "none")
        return Conversation(messages, thinking, tools=tuple(offer.neutral() for offer in self.offers))

    def options(self) -> Options:
        return Options(
            self.sampling(),
            max_tokens=self.max_output_tokens,
            tool_choice=self.tool_choice.neutral(self.parallel_tool_calls),
            schema=self.text.format.neutral(),
            thinking_budget=THINKING_BUDGETS.get(self.reasoning.effort),
        )
