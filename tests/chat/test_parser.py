import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iron_serve.chat.events import Delta, merged
from iron_serve.chat.markers import CALL_END, CALL_START, QUOTE, THOUGHT_END, THOUGHT_START
from iron_serve.chat.parser import ReplyParser
from tests.support.scripted import gemma_syntax

MARKERS = (CALL_END, CALL_START, QUOTE, THOUGHT_END, THOUGHT_START)
ODD_KEYS = ["xml:lang", "a,b", "f[0]"]
TOOLS = {"f": {"q", "max", *ODD_KEYS}, "g": set()}


def parse(written, cuts=(), in_thought=False, cut=False):
    parser, pieces = ReplyParser(TOOLS, in_thought), []
    for part in re.split(f"({'|'.join(map(re.escape, MARKERS))})", gemma_syntax(written)):
        if part in MARKERS:
            parser.marker(part)
            continue
        for start, end in pairwise([0, *sorted(cuts), None]):
            parser.text(part[start:end])
            pieces += parser.take()
    parser.end(cut)
    return Delta(0, merged([*pieces, *parser.take()]))


def told(delta):
    return delta.reasoning, delta.text, [(call.name, json.loads(call.text)) for call in delta.calls if call.closes]


def native(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{native(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(native, value)) + "]"
    return f"«{value}»" if isinstance(value, str) else json.dumps(value)


CUTS = st.lists(st.integers(0, 30), max_size=6)
TEXT = st.text("ab {}[],:\"'\\\né🌍", max_size=12)
KEYS = st.sampled_from(["q", "max", "two words", "it's", *ODD_KEYS])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(TEXT, TEXT, st.lists(st.dictionaries(KEYS, VALUES), max_size=3), CUTS)
def test_what_the_model_writes_comes_back(thought, answer, calls, cuts):
    written = f"[THINK]{thought}\n[END]{answer}" + "".join(f"[CALL f{native(call)}[END CALL]" for call in calls)
    assert told(parse(written, cuts)) == (thought, answer, [("f", call) for call in calls])


FRAGMENTS = [*MARKERS, *"{}[],:\"'\\\n 1a", "thought\n", "call:", "call:f{", "[CALL f{", "<call>g{", "q:", "max:"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), CUTS, st.booleans(), st.booleans())
def test_any_output_reads_the_same_however_it_is_split(written, cuts, in_thought, cut):
    whole = parse(written, (), in_thought, cut)
    assert parse(written, cuts, in_thought, cut) == parse(written, range(40), in_thought, cut) == whole
    assert all(isinstance(arguments, dict) for _, arguments in told(whole)[2])
    assert [call.index for call in whole.calls] == list(range(len(whole.calls)))
    assert not any(marker in piece.text for marker in MARKERS for piece in whole.pieces)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("[CALL f{q:red, blue»,max:3}[END CALL]", {"q": "red, blue", "max": 3}),
        ("[CALL f{q:red, note: blue,max:3}[END CALL]", {"q": "red, note: blue", "max": 3}),
        ("[CALL f{q:http://a/{b}}[END CALL]", {"q": "http://a/{b}"}),
        ("[CALL f{q:[red, blue],max:None}[END CALL]", {"q": ["red", "blue"], "max": None}),
        ('[CALL f{ "q": \'it\\\'s\', «max»: "a\\n\\u00e9\\"" }[END CALL]', {"q": "it's", "max": 'a\né"'}),
        ("[CALL f{q:«red}[END CALL]", {"q": "red"}),
        ("[CALL f{q:{max:3[END CALL][END CALL]", {"q": {"max": 3}}),
        ("[CALL f{q:«red»", {"q": "red"}),
        ("<|tool_call>:f{max:3}", {"max": 3}),
        ("call:f{max:3}", {"max": 3}),
        ("<call>f{q:«a»}", {"q": "a"}),
    ],
)
def test_case_14_slips_are_repaired(written, arguments):
    assert told(parse(written)) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("[CALL other{q:«a»}[END CALL]", 'call:other{q:"a"}'),
        ("[CALL f{no keys}[END CALL]", "call:f{no keys}"),
        ("[CALL f(q=1)[END CALL]", "call:f(q=1)"),
        ("call:f{q:,}", "call:f{q:,}"),
        ("Write call:f{q:1} there.", "Write call:f{q:1} there."),
        ("call: me", "call: me"),
    ],
)
def test_case_14_the_rest_is_text(written, text):
    assert told(parse(written)) == ("", text, [])


@pytest.mark.parametrize(
    ("written", "reasoning", "text", "calls"),
    [
        ("[THINK]a[CALL g{}[END CALL]", "a", "", [("g", {})]),
        ("[THINK]a[THINK]b[END]c[END]d[THINK]e[END]", "abe", "cd", []),
        ("thought\nHello.", "", "Hello.", []),
        ("thoughts differ", "", "thoughts differ", []),
        ("[THINK][END]a", "", "a", []),
        ("Now:\ncall:g{}\ncall:g{}", "", "Now:\n\n", [("g", {})] * 2),
    ],
)
def test_markers_out_of_place(written, reasoning, text, calls):
    assert told(parse(written)) == (reasoning, text, calls)


def test_case_17_a_call_cut_anywhere_is_never_complete():
    symbols = [*"f{q:[", "«", *"a}", "»", *",12]"]
    for length in range(len(symbols) + 1):
        delta = parse("[CALL " + "".join(symbols[:length]), cut=True)
        assert told(delta) == ("", "", [])
        assert all('{"q":["a}",12]'.startswith(call.text) for call in delta.calls)
