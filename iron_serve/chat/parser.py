"""The one state machine that tells a reply's answer, thoughts and calls apart.

It reads a character or a marker at a time, so how the text was split into tokens cannot matter.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from iron_serve.chat.arguments import ArgumentReader, BeyondRepairError
from iron_serve.chat.events import Piece, merged
from iron_serve.chat.markers import CALL_END, CALL_LABEL, CALL_START, QUOTE, THOUGHT_END, THOUGHT_LABEL, THOUGHT_START

UNMARKED_LABELS = (CALL_LABEL, "<call>")


@dataclass
class _Call:
    name: str
    arguments: ArgumentReader
    streams: bool  # no grammar holds a call without its marker, so that one is kept back until it is whole
    written: list[str]  # what has not been passed on, as the model wrote it
    json: list[str] = field(default_factory=lambda: ["{"])  # and as JSON
    index: int | None = None  # once some has been passed on


class ReplyParser:
    def __init__(self, tools: Mapping[str, Collection[str]], in_thought: bool = False) -> None:
        """`tools` has the name of each tool that may be called, with the keys that its schema declares."""
        self._tools = tools
        self._openers = {f"{label}{name}{{": name for label in UNMARKED_LABELS for name in tools}
        self._state: Literal["text", "reasoning", "name"] = "reasoning" if in_thought else "text"
        self._call: _Call | None = None
        self._held = ""  # what may yet prove to be a label, a call's opening, or the newline that ends a thought
        self._label_may_come, self._line_starts = not in_thought, True
        self._calls = 0
        self._pieces: list[Piece] = []

    @property
    def in_thought(self) -> bool:
        return self._state == "reasoning"

    def take(self) -> tuple[Piece, ...]:
        """Return what has become certain since the last time."""
        pieces, self._pieces = self._pieces, []
        return merged(pieces)

    def text(self, text: str) -> None:
        for character in text:
            if self._call:
                self._argument(self._call, character)
            elif self._state == "name":
                self._name(character)
            else:
                self._prose(character)

    def marker(self, marker: str) -> None:
        if marker == QUOTE and self._call:
            self._argument(self._call, QUOTE)
        elif marker == QUOTE:
            self.text('"')
        elif marker in (THOUGHT_START, THOUGHT_END, CALL_START) or (marker == CALL_END and not self.in_thought):
            self.end()
            self._state = "reasoning" if marker == THOUGHT_START else "name" if marker == CALL_START else "text"
            self._label_may_come, self._line_starts = marker == THOUGHT_START, True

    def end(self, cut: bool = False) -> None:
        """End the open call, thought or text. `cut` says that the model had more to write."""
        held, self._held = self._held, ""
        if self._call:
            self._end_call(self._call, cut)
        elif self.in_thought:
            only_label = self._label_may_come and held == THOUGHT_LABEL.strip()
            self._emit("" if only_label else held.removesuffix("\n"))
        elif not (cut and self._state == "name"):
            self._emit(held)

    def _prose(self, character: str) -> None:
        text, self._held = self._held + character, ""
        if self._label_may_come and THOUGHT_LABEL.startswith(text):
            self._held, self._label_may_come = ("", False) if text == THOUGHT_LABEL else (text, True)
            return
        self._label_may_come = False
        if self.in_thought:  # the template adds a thought's last newline again
            self._held = "\n" if character == "\n" else ""
            self._emit(text.removesuffix("\n"))
        elif self._line_starts and text in self._openers:
            self._open_call(self._openers[text], text, streams=False)
        elif self._line_starts and any(opener.startswith(text) for opener in self._openers):
            self._held = text
        else:
            self._line_starts = character == "\n"
            self._emit(text)

    def _name(self, character: str) -> None:
        if character != "{":
            self._held += character
            return
        head, self._held, self._state = self._held, "", "text"
        name = head.strip().removeprefix(CALL_LABEL if CALL_LABEL in head else ":").strip()
        if name in self._tools:
            self._open_call(name, head + "{", streams=True)
        else:
            self._emit(head + "{")

    def _open_call(self, name: str, written: str, streams: bool) -> None:
        self._call = _Call(name, ArgumentReader(self._tools[name]), streams, [written])

    def _argument(self, call: _Call, symbol: str) -> None:
        call.written.append('"' if symbol == QUOTE else symbol)
        try:
            call.json.append(call.arguments.feed(symbol))
        except BeyondRepairError:
            return self._give_up(call)
        if call.arguments.done or (call.streams and call.json[-1]):
            self._pass_on(call)
        return None

    def _end_call(self, call: _Call, cut: bool) -> None:
        if cut and not call.streams:
            return self._give_up(call)
        try:
            call.json.append("" if cut else call.arguments.finish())
        except BeyondRepairError:
            return self._give_up(call)
        return self._pass_on(call)

    def _pass_on(self, call: _Call) -> None:
        opens, closes = call.index is None, call.arguments.done
        if call.index is None:
            call.index, self._calls = self._calls, self._calls + 1
        if json := "".join(call.json):
            self._pieces.append(Piece("call", json, call.name, call.index, opens, closes))
        call.json, call.written = [], []
        if closes:
            self._call = None

    def _give_up(self, call: _Call) -> None:
        self._call, self._line_starts = None, False
        self._emit("".join(call.written))

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("reasoning" if self.in_thought else "text", text))
