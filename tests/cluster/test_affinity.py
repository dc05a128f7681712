import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iron_serve.cluster.affinity import conversation_key


def key(**request):
    return conversation_key(json.dumps(request).encode())


def user(content):
    return {"role": "user", "content": content}


LATER = [{"role": "assistant", "content": "Yes?"}, user("Go on")]
MARKED = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"messages": [user("Hello")]}, {"messages": [user("Hello"), *LATER]}),
        ({"messages": [user(MARKED)]}, {"messages": [user("Hello"), *LATER]}),
        ({"input": "Hello"}, {"input": [user([{"type": "input_text", "text": "Hello"}]), *LATER]}),
        ({"input": [{"content": "Hello"}]}, {"input": [user("Hello"), CALL, user("Go on")]}),
        ({"prompt": "Hello " * 50}, {"prompt": "Hello " * 50 + "and more"}),
        ({"prompt": [7] * 300}, {"prompt": [7] * 300 + [8]}),
    ],
)
def test_later_turns_keep_the_key(first, later):
    assert key(**first) == key(**later) is not None


def test_conversations_with_the_same_preamble_differ():
    preamble = [{"role": "system", "content": "Be brief."}, user("<environment>")]
    assert len({key(messages=[*preamble, user(f"Task {n}"), *LATER]) for n in range(20)}) == 20


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000, b"[]", b'{"model": "m"}'], ids=len)
def test_a_body_without_a_conversation_has_no_key(body):
    assert conversation_key(body) is None


NAMES = st.sampled_from(["messages", "input", "prompt", "role", "user", "content", "text", "type"])
VALUES = st.recursive(
    st.none() | st.integers() | NAMES, lambda v: st.lists(v) | st.dictionaries(NAMES, v), max_leaves=9
)


@given(st.lists(VALUES, max_size=3))
def test_nothing_after_the_first_reply_matters_however_malformed(turns):
    assert key(messages=[*turns, LATER[0]]) == key(messages=[*turns, *LATER])
