"""Compile what a request demands into a matcher. This can take a while, so it never runs on the event loop."""

import json
import logging
import re
import threading
from collections.abc import Collection, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from iron_serve.chat.conversation import REMEMBERED_TOOL_SETS, Json, Tool
from iron_serve.chat.grammar.calls import ANY_ARGUMENTS, SHARED_RULES, ArgumentRules
from iron_serve.chat.markers import CALL_END, CALL_LABEL, CALL_START, QUOTE
from iron_serve.chat.schemas import TooExoticError, values_in
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.errors import RequestError

log = logging.getLogger(__name__)

LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# Forcing would allow only one way to split fixed text into tokens, which need not be the model's.
OPTIONS = '%llguidance {"no_forcing": true}'
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}  # bounded, or a model can pad until its limit


class _Vocabulary:
    """A tokenizer, as llguidance wants to see one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(stop_ids)
        self.tokens = [tokenizer.spelling(token) for token in range(size)]
        self.special_token_ids = [token for token in {*tokenizer.controls.values(), *stop_ids} if token < size]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_escaped(self._tokenizer.escape(text))


class Compiler:
    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._size, self._stop_ids = tokenizer, size, stop_ids
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()
        self._compile = lru_cache(REMEMBERED_TOOL_SETS)(self._compile_anew)

    def matcher(self, tools: Sequence[Tool], parallel: bool, schema: Json | None) -> LLMatcher:
        """Return a matcher for calls to the tools, or for JSON that fits the schema. Copy it before use."""
        if schema is not None:
            list(values_in(schema, "The reply's schema", "response_format"))
        return self._compile(json.dumps([[[tool.name, tool.parameters] for tool in tools], parallel, schema]))

    def _compile_anew(self, request: str) -> LLMatcher:
        tools, parallel, schema = json.loads(request)
        answer = None if schema is None else f"answer: %json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"
        if answer and (error := self._attempt({}, parallel, answer).get_error()):
            reason = re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:300]
            raise RequestError(f"The reply's schema cannot be enforced: {reason}", param="response_format")
        rules = {name: _rules(index, parameters) for index, (name, parameters) in enumerate(tools)}
        if (matcher := self._attempt(rules, parallel, answer)).is_error():
            rules = {name: None if self._attempt({name: own}).is_error() else own for name, own in rules.items()}
            matcher = self._attempt(rules, parallel, answer)
        if matcher.is_error():  # too large only when taken together
            rules = dict.fromkeys(rules)
            matcher = self._attempt(rules, parallel, answer)
        if matcher.is_error():
            raise RequestError(f"The tools cannot be enforced: {matcher.get_error()[:300]}", param="tools")
        if loose := [name for name, own in rules.items() if own is None]:
            log.info("Holding calls only to well-formed syntax, as their schemas are too exotic: %.500r", loose)
        return matcher

    def _attempt(
        self, tools: dict[str, ArgumentRules | None], parallel: bool = False, answer: str | None = None
    ) -> LLMatcher:
        starts, lines = (["answer"], [answer]) if answer else ([], [])
        if tools:
            start, end, quote = (f"<[{self._tokenizer.controls[marker]}]>" for marker in (CALL_START, CALL_END, QUOTE))
            named = " | ".join(
                f"{json.dumps(name)} {own.start if own else ANY_ARGUMENTS}" for name, own in tools.items()
            )
            starts.append("call+" if parallel else "call")
            lines += [f'call: {start} "{CALL_LABEL}" ({named}) {end}', f"quote: {quote}", SHARED_RULES]
            lines += [rule for own in tools.values() if own for rule in own.rules]
        grammar = "\n".join([OPTIONS, f"start: {' | '.join(starts)}", *lines])
        matcher = LLMatcher(
            self.indexed_tokens(), grammar.encode(errors="replace").decode(), log_level=0, limits=LIMITS
        )
        matcher.compute_bitmask()  # some faults show only now
        return matcher

    def indexed_tokens(self) -> LLTokenizer:
        """Built once: for Gemma it takes a second and some 20 MB."""
        with self._trie_lock:
            if self._trie is None:
                if not self._stop_ids:
                    raise RequestError("This model has no stop token, so its replies cannot be held to a grammar.")
                vocabulary = TokenizerWrapper(_Vocabulary(self._tokenizer, self._size, self._stop_ids))
                self._trie = LLTokenizer(vocabulary, eos_token=sorted(self._stop_ids))
            return self._trie


def _rules(index: int, parameters: Json) -> ArgumentRules | None:
    try:
        return ArgumentRules(f"tool{index}", parameters)
    except (TooExoticError, RecursionError, ValueError, OverflowError):
        return None
