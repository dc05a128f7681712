"""Render a conversation through the checkpoint's own chat template, in a sandbox."""

import json
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from iron_serve.chat.conversation import Conversation, Message
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.errors import RequestError, StartupError
from iron_serve.weights.config import TextConfig

DEEPEST_VALUE = 64


class ChatTemplate:
    def __init__(self, text: TextConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes for HTML
        environment.globals.update(bos_token=text.bos_token, eos_token=text.eos_token, raise_exception=_refuse)
        environment.globals.update(strftime_now=lambda pattern: datetime.now().strftime(pattern))
        try:
            self._template = environment.from_string(text.template) if text.template else None
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the model's chat template is broken at line {error.lineno}: {error.message}"
            ) from error

    def encode(self, conversation: Conversation) -> list[int]:
        """Return the prompt's tokens. Only the template itself can write a control token."""
        if self._template is None:
            raise RequestError("This model has no chat template. Use /v1/completions.", param="messages")
        messages = conversation.messages
        if "<|tool_call>" in self._tokenizer.controls:
            messages = [part for message in messages for part in _text_before_calls(message)]
        try:
            rendered = self._template.render(
                messages=[self._message(message) for message in messages],
                add_generation_prompt=True,
                enable_thinking=conversation.thinking,
                preserve_thinking=conversation.preserve_thinking,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error
        return self._tokenizer.encode_escaped(rendered)

    def _message(self, message: Message) -> dict[str, Any]:
        safe = self._escaped
        calls = [
            {
                "id": safe(call.id),
                "type": "function",
                "function": {"name": safe(call.name), "arguments": safe(call.arguments)},
            }
            for call in message.tool_calls
        ]
        extras = {
            "reasoning_content": safe(message.reasoning),
            "tool_calls": calls,
            "tool_call_id": safe(message.tool_call_id),
        }
        return {"role": message.role, "content": safe(message.text)} | {
            key: value for key, value in extras.items() if value
        }

    def _escaped(self, value: Any, depth: int = 0) -> Any:
        if depth > DEEPEST_VALUE:
            raise RequestError(f"A tool call's arguments nest more than {DEEPEST_VALUE} deep.", param="messages")
        if isinstance(value, dict):
            return {self._tokenizer.escape(key): self._escaped(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, depth + 1) for item in value]
        return self._tokenizer.escape(value) if isinstance(value, str) else value


def _text_before_calls(message: Message) -> list[Message]:
    """Gemma's template would put such a message's text after the tool results, and close the model's turn."""
    if message.text.strip() and message.tool_calls:
        return [replace(message, tool_calls=()), replace(message, text="", reasoning="")]
    return [message]


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
