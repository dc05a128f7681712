"""Follow one reply on the engine's thread, and say which tokens may come next."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from iron_serve.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

FORBIDDEN = np.float32(-np.inf)


@dataclass(frozen=True)
class Rules:
    """What the choices of one request share. A marker is None if the model lacks it."""

    matcher: "LLMatcher | None"  # for calls, JSON or either
    free_text: bool  # whether the answer may be prose, until a call opens
    may_call: bool
    may_think: bool  # whether a thought may come before an answer that is not free
    thinking_budget: int | None
    stop_ids: frozenset[int]
    thought_start: int | None
    thought_end: int | None
    call_start: int | None


class ReplyGuide:
    """Thoughts and prose are free. From the first token of a call or of JSON, the matcher decides."""

    def __init__(self, rules: Rules, in_thought: bool) -> None:
        self._rules, self._matcher = rules, rules.matcher and rules.matcher.deep_copy()
        self._in_thought = self._has_thought = in_thought
        self._bound = False
        self._thought_tokens = 0

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        rules = self._rules
        if self._in_thought and self._budget_is_spent:
            return _only(logits, [rules.thought_end])
        if self._matcher and (self._bound or not (rules.free_text or self._in_thought)):
            return self._by_grammar(logits, self._matcher)
        banned = [] if rules.may_call else [rules.call_start]
        banned += [rules.thought_start] if self._budget_is_spent else []
        banned += [] if rules.free_text else rules.stop_ids  # a thought alone is not what was asked for
        if ids := [token for token in banned if token is not None]:
            logits = logits.copy()
            logits[ids] = FORBIDDEN
        return logits

    def accept(self, token: int) -> None:
        rules = self._rules
        if token == rules.thought_start:
            self._thought_tokens += self._in_thought
            self._in_thought = self._has_thought = True
        elif token in (rules.thought_end, rules.call_start):
            self._in_thought, self._bound = False, self._bound or token == rules.call_start
        elif self._in_thought:
            self._thought_tokens += 1
        elif not rules.free_text:
            self._bound = True
        if self._bound and self._matcher and token not in rules.stop_ids:
            self._matcher.consume_token(token)

    def check(self) -> None:
        """Once the reply has ended: raise if that was because the grammar proved too much for llguidance."""
        if self._matcher and self._matcher.is_error():
            raise RequestError(f"The schema could not be enforced to the end: {self._matcher.get_error()[:300]}")

    @property
    def _budget_is_spent(self) -> bool:
        return self._rules.thinking_budget is not None and self._thought_tokens >= self._rules.thinking_budget

    def _by_grammar(self, logits: np.ndarray, matcher: "LLMatcher") -> np.ndarray:
        rules, bits = self._rules, np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            return _only(logits, list(rules.stop_ids))
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        if rules.may_think and not (self._bound or self._has_thought or self._budget_is_spent):
            allowed[rules.thought_start] = True
        return np.where(allowed, logits, FORBIDDEN)


def _only(logits: np.ndarray, ids: list[int | None]) -> np.ndarray:
    kept, restricted = [token for token in ids if token is not None], np.full_like(logits, FORBIDDEN)
    restricted[kept] = logits[kept]
    return restricted
