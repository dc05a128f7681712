"""Put messages into the order that Gemma's template needs. It drops or garbles any other without a word."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from iron_serve.chat.conversation import Message, ToolCall

NO_RESULT = "The call gave no result."


def arranged(messages: list[Message]) -> list[Message]:
    """Calls have no ids in the prompt, so each is given exactly one result, and results follow in the calls' order."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    out = [Message("system", tuple(part for message in leading for part in message.parts))] if leading else []
    for turn, after in _rounds(messages[len(leading) :]):
        results, others = _matched(turn.tool_calls if turn else (), after)
        if turn and turn.tool_calls and turn.parts:  # or the text would come after the results, and close the turn
            out += [replace(turn, tool_calls=()), replace(turn, content=(), reasoning="")]
        elif turn:
            out.append(turn)
        out += results + others
    return out


def _rounds(messages: list[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Yield each of the assistant's messages with the others that follow it."""
    turn, after, calls = None, list[Message](), list[ToolCall]()
    for message in messages:
        if message.role != "assistant":
            after.append(message)
        elif calls and not after and not message.parts:  # parallel calls, sent as one message each
            calls += message.tool_calls
        else:
            yield turn and replace(turn, tool_calls=tuple(calls)), after
            turn, after, calls = message, [], list(message.tool_calls)
    yield turn and replace(turn, tool_calls=tuple(calls)), after


def _matched(calls: tuple[ToolCall, ...], after: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return a result for each call, and the other messages. A result without a call becomes the user's text."""
    waiting = defaultdict[tuple[str, str], deque[int]](deque)
    for place, message in enumerate(after):
        if message.role == "tool":
            waiting["id", message.tool_call_id].append(place)
            waiting["name", message.tool_name].append(place)
    places: dict[int, int] = {}  # of each call's result
    taken = set()
    for clues in (
        [("id", call.id or "\0") for call in calls],
        [("name", call.name) for call in calls],
        [("name", "")] * len(calls),
    ):
        for index, clue in enumerate(clues):
            while index not in places and waiting[clue]:
                if (place := waiting[clue].popleft()) not in taken:
                    places[index] = place
                    taken.add(place)
    results = [
        Message("tool", after[places[i]].content if i in places else NO_RESULT, "", (), call.id, call.name)
        for i, call in enumerate(calls)
    ]
    others = (message for place, message in enumerate(after) if place not in taken)
    return results, [Message("user", ("Tool result:", *m.parts)) if m.role == "tool" else m for m in others]
