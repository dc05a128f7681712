"""Decide how a request's replies are to be held and read."""

from collections import Counter

from iron_serve.chat.conversation import Conversation, Options, Prompt, Tool, ToolChoice
from iron_serve.chat.grammar.compiler import Compiler
from iron_serve.chat.grammar.guide import ReplyGuide, Rules
from iron_serve.chat.markers import CALL_START, THOUGHT_END, THOUGHT_START
from iron_serve.chat.parser import ReplyParser
from iron_serve.chat.schemas import ToolSchema
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.errors import RequestError

LONGEST_TOOL_NAME = 256


class Planner:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_ids: frozenset[int], carries_tools: bool) -> None:
        self._tokenizer, self._stop_ids, self._carries_tools = tokenizer, stop_ids, carries_tools
        self._compiler = Compiler(tokenizer, vocabulary, stop_ids)
        self._markers = [tokenizer.controls.get(marker) for marker in (THOUGHT_START, THOUGHT_END, CALL_START)]
        self.can_think = None not in self._markers[:2]

    def warm_up(self) -> None:
        if self._carries_tools:
            self._compiler.indexed_tokens()

    def plan(
        self, prompt: Prompt, tokens: list[int], options: Options
    ) -> list[tuple[ReplyGuide | None, ReplyParser | None]]:
        """Return a guide and a parser for each choice, where one is needed."""
        chat = prompt if isinstance(prompt, Conversation) else None
        tools = self._callable(chat.tools if chat else (), options.tool_choice)
        rules = self._rules(chat, tools, options)
        parsed = chat is not None and (self.can_think or self._carries_tools)
        last_control = next((token for token in reversed(tokens) if self._tokenizer.is_control(token)), -1)
        in_thought = parsed and last_control == self._markers[0]
        keys = {tool.name: ToolSchema(tool.parameters).keys for tool in tools}
        return [
            (ReplyGuide(rules, in_thought) if rules else None, ReplyParser(keys, in_thought) if parsed else None)
            for _ in range(options.choices)
        ]

    def _rules(self, chat: Conversation | None, tools: list[Tool], options: Options) -> Rules | None:
        choice, thinking = options.tool_choice, bool(chat and chat.thinking and not chat.opening and self.can_think)
        schema, budget = None if choice.mode == "required" else options.schema, options.thinking_budget
        if schema is not None and chat and chat.opening and chat.opening.parts:
            raise RequestError("A reply that continues the last message cannot be held to a schema.", param="messages")
        if schema is None and not (chat and chat.tools) and not (thinking and budget is not None):
            return None  # so that a device can sample by itself
        matcher = self._compiler.matcher(tools, choice.parallel, schema) if tools or schema is not None else None
        free_text, (thought_start, thought_end, call_start) = (
            schema is None and choice.mode != "required",
            self._markers,
        )
        budget = budget if thinking else None
        return Rules(
            matcher, free_text, bool(tools), thinking, budget, self._stop_ids, thought_start, thought_end, call_start
        )

    def _callable(self, tools: tuple[Tool, ...], choice: ToolChoice) -> list[Tool]:
        declared = Counter(tool.name for tool in tools)
        for name, count in declared.items():
            if not 0 < len(name) <= LONGEST_TOOL_NAME or "{" in name or name != name.strip() or not name.isprintable():
                raise RequestError(f"{name[:100]!r} cannot be a tool's name.", param="tools")
            if count > 1:
                raise RequestError(f"Two tools are named {name!r}.", param="tools")
        if unknown := [name for name in choice.names or () if name not in declared]:
            raise RequestError(f"tool_choice names {unknown[0][:100]!r}, which is not in tools.", param="tool_choice")
        names = set(declared if choice.names is None else choice.names) if choice.mode != "none" else set()
        if choice.mode == "required" and not names:
            raise RequestError("tool_choice requires a call, but there are no tools to call.", param="tool_choice")
        if names and not self._carries_tools:
            message = "This model cannot use tools: its template and tokens lack Gemma 4's tool calls. Leave tools out."
            raise RequestError(message, code="unsupported_parameter", param="tools")
        return [tool for tool in tools if tool.name in names]
