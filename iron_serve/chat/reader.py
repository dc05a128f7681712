"""Read one choice's tokens as deltas."""

import codecs
from collections.abc import Iterable, Iterator

from iron_serve.chat.conversation import Options
from iron_serve.chat.events import Candidate, Delta, Finish, Piece, ScoredToken, merged
from iron_serve.chat.parser import ReplyParser
from iron_serve.chat.stops import StopFilter
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.sequence import Token


class ReplyReader:
    def __init__(self, choice: int, tokenizer: Tokenizer, options: Options, parser: ReplyParser | None) -> None:
        """Without a parser, everything is the answer."""
        self._choice, self._tokenizer, self._parser = choice, tokenizer, parser
        self._stops, self._one_call = StopFilter(options.stop), not options.tool_choice.parallel
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._called = False
        self._offset = 0

    def read(self, token: Token) -> Delta:
        """The delta has a finish reason if the token has, or if it completes a stop string or the only call."""
        scored = self._scored(token)
        pieces = merged(piece for piece in self._until_stop(self._parse(token), token.finish is not None) if piece.text)
        finish: Finish | None = "stop" if self._stopped else token.finish
        if finish == "stop" and self._called:
            finish = "tool_calls"
        return Delta(self._choice, pieces, scored, finish, self._stops.stopped)

    @property
    def in_thought(self) -> bool:
        return self._parser is not None and self._parser.in_thought

    @property
    def _stopped(self) -> bool:
        return bool(self._stops.stopped) or (self._called and self._one_call)

    def _parse(self, token: Token) -> Iterable[Piece]:
        spelling, control = self._tokenizer.spelling(token.id), self._tokenizer.is_control(token.id)
        silent = control or token.finish == "stop"
        text = self._characters.decode(b"" if silent else spelling, control or token.finish is not None)
        self._offset += len(text)
        if self._parser is None:
            return [Piece("text", text)]
        self._parser.text(text)
        if control:
            self._parser.marker(spelling.decode())
        if token.finish:
            self._parser.end(cut=token.finish == "length")
        return self._parser.take()

    def _until_stop(self, pieces: Iterable[Piece], last: bool) -> Iterator[Piece]:
        """Stop strings apply to the answer only, never to thoughts or arguments."""
        for piece in pieces:
            if piece.kind == "text":
                yield Piece("text", self._stops.feed(piece.text))
            else:
                yield from (Piece("text", self._stops.feed("", last=True)), piece)
                self._called = piece.closes if piece.kind == "call" else self._called
            if self._stopped:
                return
        yield Piece("text", self._stops.feed("", last))

    def _scored(self, token: Token) -> tuple[ScoredToken, ...]:
        if token.logprobs is None:
            return ()
        pairs = [(token.id, token.logprobs.chosen), *token.logprobs.top]
        chosen, *top = (Candidate(self._tokenizer.spelling(id_), logprob) for id_, logprob in pairs)
        return (ScoredToken(chosen, top, self._offset),)
