"""Turn a call's arguments from Gemma's syntax into JSON as they arrive, repairing the slips that models make."""

import json
import re
from collections.abc import Collection

from iron_serve.chat.markers import PLAIN_KEY, QUOTE

BLANK = " \t\r\n"
_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["'\\/bfnrt]""")
_CLOSER_OF = {"{": "}", "[": "]"}


class BeyondRepairError(Exception):
    pass


class ArgumentReader:
    """Starts after the opening brace. It takes one character or QUOTE at a time, and returns the JSON now certain."""

    def __init__(self, declared_keys: Collection[str]) -> None:
        self._declared = declared_keys
        self._odd = sorted((f"{key}:" for key in declared_keys if not re.fullmatch(PLAIN_KEY, key)), key=len)[::-1]
        self._closers = ["}"]  # of the open objects and lists
        self._comma = ""  # what must come before the next member
        self._bare = ""  # the member so far, outside any string
        self._key: str | None = None  # the member's key, if that came in quotes
        self._quote = ""  # what will end the open string
        self._in_key = self._escaped = False
        self._held = ""  # of the open string

    @property
    def done(self) -> bool:
        return not self._closers

    def feed(self, symbol: str) -> str:
        return self._inside_string(symbol) if self._quote else self._outside_string(symbol)

    def finish(self) -> str:
        """Close whatever the model left open."""
        out = ""
        if self._quote == QUOTE and not self._in_key:
            self._held = self._held[: -len(self._closers)]  # those were meant to close the call
            out = self._end_string()
        elif self._quote:
            raise BeyondRepairError
        while self._closers:
            out += self._close()
        return out

    def _inside_string(self, symbol: str) -> str:
        if symbol == self._quote and not self._escaped:
            return self._end_string()
        self._escaped = self._quote != QUOTE and symbol == "\\" and not self._escaped
        self._held += '"' if symbol == QUOTE else symbol
        if self._quote != QUOTE or self._in_key or symbol in "}]":
            return ""
        text, self._held = self._held, ""
        return _string(text)[1:-1]

    def _end_string(self) -> str:
        text = self._held if self._quote == QUOTE else _ESCAPE.sub(_unescaped, self._held)
        self._quote = self._held = ""
        if self._in_key:
            self._key, self._bare = text, ""
            return ""
        return _string(text)[1:]

    def _outside_string(self, symbol: str) -> str:
        if symbol not in (QUOTE, *"\"'{}[],:") or any(key.startswith(self._bare + symbol) for key in self._odd):
            self._bare += symbol
            return ""
        value, in_list = self._split()[1], self._closers[-1] == "]"
        value_is_next = value is not None and not value.strip(BLANK)
        if symbol in (QUOTE, '"', "'") and (value_is_next or self._between_members):
            self._quote, self._in_key = symbol, not value_is_next
            return self._member('"') if value_is_next else ""
        if symbol == QUOTE:  # the end of a string that was never opened
            return self._member(_string(value or ""))
        if symbol in _CLOSER_OF and value_is_next:
            out, self._comma = self._member(symbol), ""
            self._closers.append(_CLOSER_OF[symbol])
            return out
        if symbol == "," and (in_list or value_is_next or self._between_members or _scalar(value or "")):
            return self._bare_member()
        if symbol in ("}", self._closers[-1]) and (value or "").count("{") <= (value or "").count("}"):
            return self._close() + (self.feed(symbol) if in_list and symbol == "}" else "")
        return self._after_bare_string(value) if symbol == ":" and value and not in_list else self._keep(symbol)

    def _keep(self, symbol: str) -> str:
        self._bare += symbol
        return ""

    def _after_bare_string(self, value: str) -> str:
        """A comma ends a string without delimiters only if a declared key follows, so that no key is invented."""
        before, comma, key = value.rpartition(",")
        if not comma or key.strip(BLANK) not in self._declared:
            return self._keep(":")
        out, self._bare = self._member(_string(before.strip(BLANK))), f"{key}:"
        return out

    def _close(self) -> str:
        out, self._comma = self._bare_member(), ","
        return out + self._closers.pop()

    @property
    def _between_members(self) -> bool:
        return self._key is None and not self._bare.strip(BLANK)

    def _bare_member(self) -> str:
        if self._between_members:
            self._bare = ""
            return ""
        if not (value := (self._split()[1] or "").strip(BLANK)):
            raise BeyondRepairError
        return self._member(_scalar(value) or _string(value))

    def _member(self, start_of_value: str) -> str:
        key, value = self._split()
        plain = key is None or key == self._key or key in self._declared or re.fullmatch(PLAIN_KEY, key)
        if value is None or not plain:
            raise BeyondRepairError
        out = self._comma + ("" if key is None else f"{_string(key)}:") + start_of_value
        self._comma, self._bare, self._key = ",", "", None
        return out

    def _split(self) -> tuple[str | None, str | None]:
        """Return the member's key, unless it is in a list, and its bare value, if that has been reached."""
        if self._closers[-1] == "]":
            return None, self._bare
        if odd := next((key for key in self._odd if self._key is None and self._bare.startswith(key)), None):
            return odd[:-1], self._bare[len(odd) :]
        key, colon, value = self._bare.partition(":")
        return key.strip(BLANK) if self._key is None else self._key, value if colon else None


def _scalar(text: str) -> str | None:
    word = _PYTHON_WORDS.get(text.strip(BLANK), text.strip(BLANK))
    return word if _SCALAR.fullmatch(word) else None


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unescaped(escape: re.Match[str]) -> str:
    return "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"').encode(errors="replace").decode()
