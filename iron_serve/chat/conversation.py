"""What every wire protocol translates a request into."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from iron_serve.errors import RequestError
from iron_serve.media.attachment import Attachment

MOST_SCHEMA_BYTES = 2 * 2**20  # more than any context can show the model
REMEMBERED_TOOL_SETS = 8  # an agent sends the same tools in every turn

Json = dict[str, Any]
type Part = str | Attachment  # the kinds of content; ChatTemplate._content renders each


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON Schema


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json | str  # a string is JSON, or what is left of it


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str | tuple[Part, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # a result names its call by id, by tool, or not at all
    tool_name: str = ""

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(filter(None, (self.content,) if isinstance(self.content, str) else self.content))

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    thinking: bool = False
    preserve_thinking: bool = False
    tools: tuple[Tool, ...] = ()
    continues: bool = False  # whether the reply carries on from the last message, if that is the assistant's text

    def __post_init__(self) -> None:
        _check_size([vars(tool) for tool in self.tools], "tools")

    @property
    def opening(self) -> Message | None:
        """The message that the reply must carry on from."""
        last = self.messages[-1]
        return last if self.continues and last.role == "assistant" and not last.tool_calls else None


Prompt = Conversation | str | list[int]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # None for all of the tools
    parallel: bool = True


@dataclass(frozen=True)
class Options:
    """How to generate. `sampling` holds the fields of Sampling that the request sets; the model has the defaults."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    choices: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None for no log-probabilities at all
    tool_choice: ToolChoice = ToolChoice()
    schema: Json | None = None  # that the answer must fit
    thinking_budget: int | None = None  # in tokens

    def __post_init__(self) -> None:
        _check_size(self.schema, "the reply's schema")


def _check_size(schema: object, what: str) -> None:
    if len(json.dumps(schema)) > MOST_SCHEMA_BYTES:
        raise RequestError(f"The limit on {what} is {MOST_SCHEMA_BYTES >> 20} MiB of JSON.", status=413)
