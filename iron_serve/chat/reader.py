"""Read one choice's tokens as text and reasoning."""

import codecs
from collections.abc import Sequence

from iron_serve.chat.events import Candidate, Delta, ScoredToken
from iron_serve.chat.stops import StopFilter
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.sequence import Token

THOUGHT_START, THOUGHT_END, THOUGHT_LABEL = "<|channel>", "<channel|>", "thought\n"


class ReplyReader:
    def __init__(self, choice: int, tokenizer: Tokenizer, stops: Sequence[str], chat_prompt: list[int] | None) -> None:
        """Thoughts are set apart only in a chat, whose prompt may end inside one."""
        self._choice, self._tokenizer, self._stops = choice, tokenizer, StopFilter(stops)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._markers = {
            tokenizer.controls[marker]: marker == THOUGHT_START
            for marker in (THOUGHT_START, THOUGHT_END)
            if chat_prompt and marker in tokenizer.controls
        }
        last_control = next((token for token in reversed(chat_prompt or []) if tokenizer.is_control(token)), -1)
        self._thinking = self._markers.get(last_control, False)
        self._label: str | None = None  # the opening of a thought, while it may still be just the channel's name
        self._offset = 0

    def read(self, token: Token) -> Delta:
        """The delta has a finish reason if the token has, or if it completes a stop string."""
        scored = self._scored(token)
        silent = token.finish == "stop" or self._tokenizer.is_control(token.id)
        closes = token.finish is not None or token.id in self._markers
        piece = self._characters.decode(b"" if silent else self._tokenizer.spelling(token.id), closes)
        reasoning, answer = (self._without_label(piece, closes), "") if self._thinking else ("", piece)
        if token.id in self._markers:
            self._thinking = self._markers[token.id]
            self._label = "" if self._thinking else None
        self._offset += len(answer)
        text = self._stops.feed(answer, last=token.finish is not None)
        return Delta(self._choice, text, reasoning, scored, "stop" if self._stops.stopped else token.finish)

    def _without_label(self, piece: str, closes: bool) -> str:
        if self._label is None:
            return piece
        opening = self._label + piece
        if THOUGHT_LABEL.startswith(opening) and (not closes or opening == THOUGHT_LABEL.strip()):
            self._label = opening
            return ""
        self._label = None
        return opening.removeprefix(THOUGHT_LABEL)

    def _scored(self, token: Token) -> tuple[ScoredToken, ...]:
        if token.logprobs is None:
            return ()
        pairs = [(token.id, token.logprobs.chosen), *token.logprobs.top]
        chosen, *top = (Candidate(self._tokenizer.spelling(id_), logprob) for id_, logprob in pairs)
        return (ScoredToken(chosen, top, self._offset),)
