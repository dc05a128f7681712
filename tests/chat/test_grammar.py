"""Grammars over Google's own vocabulary. jsonschema and the template are the oracles."""

import json

import jsonschema
import numpy as np
import pytest

from iron_serve.chat.conversation import Conversation, Message, Options, Tool, ToolCall, ToolChoice
from iron_serve.chat.events import Delta
from iron_serve.chat.planning import Planner
from iron_serve.chat.reader import ReplyReader
from iron_serve.chat.template import ChatTemplate
from iron_serve.engine.sequence import Token
from iron_serve.errors import RequestError
from tests.support.schemas import example
from tests.support.scripted import gemma_syntax

SIZE, CALL_START, STOP = 262144, 48, 50
FLAT = np.zeros(SIZE, np.float32)


@pytest.fixture(scope="module")
def start(gemma):
    planner = Planner(gemma[0], SIZE, gemma[1].stop_ids, carries_tools=True)

    def start(parameters, thinking=False, **options):
        tools = () if parameters is None else (Tool("f", "", parameters), Tool("f2"))
        [(guide, parser)] = planner.plan(
            Conversation([Message("user")], thinking, tools=tools), [2], Options(**options)
        )
        return guide, ReplyReader(0, gemma[0], Options(**options), parser)

    return start


@pytest.fixture
def accepts(start, gemma):
    def accepts(parameters, written, **options):
        guide, _ = start(parameters, **options)
        for token in [*gemma[0].encode(gemma_syntax(written)), STOP]:
            if guide.restrict(FLAT)[token] < 0:
                return False
            guide.accept(token)
        return True

    return accepts


def test_every_call_that_the_template_renders_is_accepted_and_read_back(start, gemma):
    template = ChatTemplate(gemma[1], gemma[0])
    for schema, value in map(example, range(150)):
        jsonschema.validate(value, schema)
        turn = Message("assistant", tool_calls=(ToolCall("1", "f", value),))
        tokens = template.encode(Conversation([Message("user", "hi"), turn], tools=(Tool("f", "", schema),)))
        (guide, reader), deltas = start(schema), []
        for token in tokens[tokens.index(CALL_START) : tokens.index(STOP) + 1]:
            assert guide.restrict(FLAT)[token] == 0, (schema, value, gemma[0].spelling(token))
            guide.accept(token)
            deltas.append(reader.read(Token(token, None, "stop" if token == STOP else None)))
        assert [json.loads(call.text) for call in Delta.join(deltas).calls] == [value]


PLACE = {"properties": {"z": {"type": "integer", "maximum": 9}, "B": {"enum": ["x"]}, "a": {}}, "required": ["z"]}


@pytest.mark.parametrize(
    ("call", "fits"),
    [
        ("f{z:1,B:«x»,a:[]}", True),
        ("f{a:[],B:«x»,z:1}", True),
        ("f2{}", True),
        ("f2{a:1}", False),
        ("f3{}", False),
        ("f{}", False),
        ("f{z:10}", False),
        ("f{z:«1»}", False),
        ("f{z:1,z:1}", False),
        ("f{z:1,B:x»}", False),
        ("f{z:1,invented:1}", False),
    ],
)
def test_calls_are_held_to_name_and_schema(accepts, call, fits):
    assert accepts(PLACE, f"Sure.[CALL {call}[END CALL]") == fits


def test_no_varied_schema_is_too_exotic(accepts):
    for schema, _ in map(example, range(150)):
        assert not accepts(schema, "[CALL f{undeclared:«x»}[END CALL]")


def test_a_tool_with_a_thousand_optional_keys(accepts):
    wide = {"properties": {f"p{i}": {"type": "integer"} for i in range(1000)}}
    assert accepts(wide, "[CALL f{p5:1,p999:2}[END CALL]")
    assert not accepts(wide, "[CALL f{p5:1,p999:true}[END CALL]")


def test_tool_choice(accepts):
    call, other = "[CALL f{z:1}[END CALL]", "[CALL f2{}[END CALL]"
    replies = ["Hi.", call, call + other, other, "[THINK]Hm.[END]" + call, "[THINK]Hm." + call, "[THINK]Hm."]
    for choice, allowed in [
        (ToolChoice("auto"), "1111111"),
        (ToolChoice("none"), "1000001"),
        (ToolChoice("required"), "0111110"),
        (ToolChoice("auto", parallel=False), "1101111"),
        (ToolChoice("required", ("f2",)), "0001000"),
    ]:
        got = [accepts(PLACE, reply, tool_choice=choice, thinking=True) for reply in replies]
        assert got == [flag == "1" for flag in allowed], choice


def test_with_tools_and_a_schema_either_may_come(accepts):
    replies = ["[CALL f{z:1}[END CALL]", '{\n  "ok": true\n}', "Hi.", "{" + " " * 200 + "}", "[THINK]Hm.[END]{}"]
    assert [accepts(PLACE, reply, schema={"type": "object"}) for reply in replies] == [True, True, False, False, False]


def doubling(levels):
    """Thirty lines that describe a billion alternatives."""
    twice = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(levels)}
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": twice}


@pytest.mark.parametrize(
    "exotic",
    [
        {"properties": {"a": {"type": "string", "pattern": "(?=x)(a)\\1"}}},
        {"properties": {"a": {"type": "string", "pattern": "(\ud83d"}}},
        {"properties": {"a": {"$ref": "https://schemas.example/a.json"}}},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"type": "integer", "minimum": 5, "maximum": 2}}},
        {"properties": {"a": {"not": {"type": "null"}, "type": "text", "required": True, "enum": 3}}},
        {"properties": {"a": {"type": "array", "minItems": -1, "maxItems": 10**30}}},
        {"properties": 7, "type": 1, "anyOf": {}},
        {"type": "string"},
        doubling(30),
    ],
)
def test_an_exotic_tool_still_gets_well_formed_calls(accepts, gemma, exotic):
    assert ChatTemplate(gemma[1], gemma[0]).encode(Conversation([Message("user")], tools=(Tool("f", "", exotic),)))
    assert accepts(exotic, "[CALL f{a:«x»}[END CALL]")
    assert not accepts(exotic, "[CALL f{a:x}[END CALL]")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"not": {"type": "null"}},
        {"$ref": "https://schemas.example/a.json"},
        {"type": "integer", "minimum": 5, "maximum": 2},
        {"if": {"type": "null"}, "then": False, "x-guidance": {"lenient": True}},
        {"type": "text"},
    ],
)
def test_a_reply_schema_that_cannot_be_enforced_is_refused(start, schema):
    with pytest.raises(RequestError, match="cannot be enforced") as caught:
        start(None, schema=schema)
    assert caught.value.param == "response_format"


def test_a_plain_request_has_no_guide(start):
    assert start(None, thinking=True)[0] is start(None, thinking_budget=5)[0] is None
