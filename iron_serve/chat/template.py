"""Render a conversation through the checkpoint's own chat template, in a sandbox."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any

from jinja2 import TemplateSyntaxError

from iron_serve.chat.conversation import REMEMBERED_TOOL_SETS, Conversation, Json, Message, Part, Tool, ToolCall
from iron_serve.chat.declarations import declaration
from iron_serve.chat.history import arranged
from iron_serve.chat.markers import CALL_END, CALL_START, QUOTE
from iron_serve.chat.sandbox import Sandbox
from iron_serve.chat.schemas import DEEPEST_VALUE
from iron_serve.chat.tokenizer import NOTHING, Tokenizer
from iron_serve.errors import RequestError, StartupError
from iron_serve.media.attachment import Attachment
from iron_serve.media.prompt import MARKERS
from iron_serve.weights.config import TextConfig

LONGEST_PROMPT = 2**24  # in characters; tokenising more would only delay the refusal
PLACEHOLDER = re.compile("|".join(f"(?P<{kind}>{re.escape(markers[0])})" for kind, markers in MARKERS.items()))

# Google's template scans on to the last message after it has found what it wants, and searches the calls for a name
# that each result already has. These make it linear, and change nothing that it writes.
SHORTCUTS = {
    "{%- if ns_tool_scan.stopped -%}": "{%- if ns_tool_scan.stopped -%}{%- break -%}",
    "{%- if not next_nt.found -%}": "{%- if next_nt.found -%}{%- break -%}{%- else -%}",
    "{%- for tc in message.get('tool_calls') -%}": "{%- for tc in [] -%}",
}


class ChatTemplate:
    def __init__(self, text: TextConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, source = tokenizer, text.template or ""
        self._writes_calls = tokenizer.controls.keys() >= {CALL_START, CALL_END, QUOTE}
        self.carries_tools = self._writes_calls and "tools" in source
        self._declared = lru_cache(REMEMBERED_TOOL_SETS)(self._declare)
        if all(slow in source for slow in SHORTCUTS):
            for slow, fast in SHORTCUTS.items():
                source = source.replace(slow, fast)
        tokens = {"bos_token": text.bos_token, "eos_token": text.eos_token}
        try:
            self._template = Sandbox().from_string(source, tokens) if source else None
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the model's chat template is broken at line {error.lineno}: {error.message}"
            ) from error

    def attachments(self, conversation: Conversation) -> list[Attachment]:
        """Return the images and recordings, in the order of their placeholders in the prompt."""
        messages = conversation.messages
        if self._writes_calls and any(message.attachments for message in messages):
            messages = arranged(messages)
        return [file for message in messages for file in message.attachments]

    def encode(self, conversation: Conversation) -> list[int]:
        """Return the prompt's tokens. Only the template itself can write a control token."""
        rendered, files = self._render(conversation), self.attachments(conversation)
        if files and not _has_places(rendered, files):
            raise self._first_dropped(conversation, files).refusal("has no place there in the model's chat template")
        return self._tokenizer.encode_escaped(rendered)

    def _first_dropped(self, conversation: Conversation, files: list[Attachment]) -> Attachment:
        """Placeholders all look alike, so find the fewest files of which the template drops one."""

        def drops_one(last: int) -> bool:
            later = set(files[last + 1 :])
            messages = [replace(m, content=tuple(p for p in m.parts if p not in later)) for m in conversation.messages]
            return not _has_places(self._render(replace(conversation, messages=messages)), files[: last + 1])

        return files[bisect_left(range(len(files) - 1), True, key=drops_one)]

    def _render(self, conversation: Conversation) -> str:
        if self._template is None:
            raise RequestError("This model has no chat template. Use /v1/completions.", param="messages")
        opening = conversation.opening
        messages = self._messages(conversation.messages[:-1] if opening else conversation.messages)
        tools = self._declared(json.dumps([vars(tool) for tool in conversation.tools if self.carries_tools]))
        try:
            rendered = self._template.render(
                messages=messages,
                tools=tools or None,
                add_generation_prompt=True,
                enable_thinking=conversation.thinking and not opening,
                preserve_thinking=conversation.preserve_thinking,
            )
        except Exception as error:  # a template is the checkpoint's own program, and may raise anything
            raise RequestError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error
        if len(rendered) > LONGEST_PROMPT:
            message = f"The prompt has {len(rendered)} characters, far beyond any maximum context length."
            raise RequestError(message, code="context_length_exceeded", param="messages")
        return rendered + (self._text(opening.parts) if opening else "")

    def _declare(self, tools: str) -> list[Json]:
        return [self._escaped(declaration(Tool(**tool)), -DEEPEST_VALUE) for tool in json.loads(tools)]

    def _messages(self, messages: list[Message]) -> list[Json]:
        if not self._writes_calls:
            return list(map(self._message, messages))
        shown = list(map(self._message, arranged(messages)))
        for said, following in pairwise(shown):
            # Trimmed, the text before a call would differ from what the cache holds, and the call be computed again.
            text = said["content"]
            if said["role"] == "assistant" and isinstance(text, str) and text.strip() and "tool_calls" in following:
                said["content"] = NOTHING + text + NOTHING
        return shown

    def _message(self, message: Message) -> Json:
        safe = self._escaped
        calls = [
            {
                "id": safe(call.id),
                "type": "function",
                "function": {"name": safe(call.name), "arguments": safe(_arguments(call))},
            }
            for call in message.tool_calls
        ]
        extras = {
            "reasoning_content": safe(message.reasoning),
            "tool_calls": calls,
            "tool_call_id": safe(message.tool_call_id),
            "name": safe(message.tool_name),
        }
        return {"role": message.role, "content": self._content(message)} | {
            key: value for key, value in extras.items() if value
        }

    def _content(self, message: Message) -> str | list[Json]:
        if not message.attachments:
            return self._text(message.parts)
        if message.role == "tool":  # the template runs a result's texts together, before its files
            return [{"type": "text", "text": self._text(message.parts)}, *_slots(message.parts)]
        content: list[Json] = []
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            parts = list(run)
            content += [{"type": "text", "text": self._text(parts)}] if is_text else _slots(parts)
        return content

    def _text(self, parts: Iterable[Part]) -> str:
        return "\n".join(self._tokenizer.escape(part) for part in parts if isinstance(part, str))

    def _escaped(self, value: Any, depth: int = 0) -> Any:
        if depth > DEEPEST_VALUE:
            raise RequestError(f"A tool or its arguments nest more than {DEEPEST_VALUE} deep.", param="messages")
        if isinstance(value, dict):
            return {self._tokenizer.escape(key): self._escaped(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, depth + 1) for item in value]
        return self._tokenizer.escape(value) if isinstance(value, str) else value


class _Number(float):
    """Prints as the model wrote it: 0.00001 and 1.50, not 1e-05 and 1.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def _slots(parts: Iterable[Part]) -> list[Json]:
    return [{"type": part.kind} for part in parts if isinstance(part, Attachment)]


def _has_places(rendered: str, files: list[Attachment]) -> bool:
    return [match.lastgroup for match in PLACEHOLDER.finditer(rendered)] == [file.kind for file in files]


def _arguments(call: ToolCall) -> Json:
    """Arguments that are not a JSON object, as when a reply was cut short, are kept as text."""
    if isinstance(call.arguments, dict):
        return call.arguments
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(call.arguments or "{}", parse_float=_Number), dict):
            return parsed
    return {"arguments": call.arguments}
