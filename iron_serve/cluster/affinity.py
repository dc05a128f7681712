"""Name the conversation that a request belongs to, in any protocol, so that its turns reach one replica."""

from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from iron_serve.home import fingerprint

PROMPT_OPENING = 256  # characters or tokens; a shorter prompt is cheap to compute again


def conversation_key(body: bytes) -> str | None:
    """Hash what the user said before the first reply, which every later turn repeats."""
    try:
        request = from_json(body)
    except ValueError:
        return None  # any replica can say what is wrong with it
    match request:
        case {"messages": list(turns)} | {"input": list(turns)}:
            opening = takewhile(lambda turn: _role(turn) in ("system", "developer", "user"), turns)
            return fingerprint(*(_text(turn.get("content")) for turn in opening if _role(turn) == "user"))
        case {"input": str(text)}:
            return fingerprint(text)
        case {"prompt": str(prompt) | list(prompt)}:
            return fingerprint(prompt[:PROMPT_OPENING])
    return None


def _role(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return None
    return turn.get("role") or ("user" if turn.get("type", "message") == "message" else None)


def _text(content: Any) -> str:
    """Only the text, since clients move cache marks, and turn a string into parts, from one turn to the next."""
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
