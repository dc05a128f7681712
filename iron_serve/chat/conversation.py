"""What every wire protocol translates a request into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    thinking: bool = False
    preserve_thinking: bool = False


Prompt = Conversation | str | list[int]


@dataclass(frozen=True)
class Options:
    """How to generate. `sampling` holds the fields of Sampling that the request sets; the model has the defaults."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    choices: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None for no log-probabilities at all
