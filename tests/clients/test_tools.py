"""Tools, reasoning and schemas, in every protocol, plain and streamed."""

import json

import pytest
from llguidance import LLParserLimits

from iron_serve.chat.grammar import compiler
from tests.clients.protocols import Chat, Messages, Ollama, Responses
from tests.support.scripted import gemma_syntax, spelt
from tests.support.servers import events

LAMP = {"lamp": {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}}
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
TEXT = {"type": "string"}
WITH_TOOL_CHOICE = pytest.mark.parametrize("api", [Chat, Responses, Messages], indirect=True)


def test_a_streamed_two_round_tool_loop(api, server, gemma):
    """Each prompt is the last one, what the model wrote, and the results: all that a prefix cache could wish for."""
    messages, seen = [{"role": "user", "content": "Lights on."}], ""
    rounds = [
        (
            "[THINK]Both.\n[END]On it.\n\n[CALL lamp{id:1}[END CALL][CALL lamp{id:2}[END CALL]",
            "Both.",
            "On it.\n\n",
            [1, 2],
        ),
        ("Again.\n[END][CALL lamp{id:2}[END CALL]", "Again.", "", [2]),
        ("fine\n[END]It is on.", "fine", "It is on.", []),
    ]
    for written, reasoning, text, ids in rounds:
        count = len(server.write(written))
        reply = api.both_ways(messages, tools=LAMP, think=True)
        assert (reply.reasoning, reply.text, reply.calls) == (reasoning, text, [("lamp", {"id": i}) for i in ids])
        assert (reply.finish, len(set(reply.ids))) == ("tool_calls" if ids else "stop", len(ids))
        assert reply.tokens == (len(server.model.prompts[-1]), count + 1)
        assert not seen or server.model.prompts[-1] == gemma[0].encode(seen)
        messages += reply.history + api.results(reply, [f"lit {i}" for i in ids])
        results = "".join(f"<|tool_response>response:lamp{{value:«lit {i}»}}<tool_response|>" for i in ids)
        seen = server.prompt() + gemma_syntax(f"{written}{results}[THINK]")


def test_case_12_awkward_properties_reach_the_prompt(api, server):
    properties = {"description": TEXT, "due": {"type": ["string", "null"]}}
    api.ask(tools={"add_note": {"type": "object", "properties": properties}})
    assert gemma_syntax("{description:{type:«STRING»},due:{nullable:true,type:«STRING»}}") in server.prompt()


@pytest.mark.parametrize("bytewise", [False, True])
def test_case_13_strings_hold_anything(api, server, bytewise, gemma):
    tokens = server.write('[CALL save{opts:{tags:[«a,b»],n:2},text:«say "x}", k:1 🌍»}[END CALL]')
    if bytewise:
        spellings = [[t] if gemma[0].is_control(t) else spelt(gemma[0].spelling(t).decode()) for t in tokens]
        server.model.script = [token for spelling in spellings for token in spelling]
    reply = api.both_ways(tools={"save": {"properties": {"opts": {"type": "object"}, "text": TEXT}}})
    assert (reply.text, reply.calls) == (
        "",
        [("save", {"opts": {"tags": ["a,b"], "n": 2}, "text": 'say "x}", k:1 🌍'})],
    )


def test_case_14_an_undeclared_tool_is_never_called(api, server):
    server.write("[CALL other{id:1}[END CALL]")
    reply = api.both_ways()
    assert (reply.text, reply.calls, reply.finish) == ("call:other{id:1}", [], "stop")
    assert [name for name, _ in api.both_ways(tools={"only": {"properties": {}}}).calls] == ["only"]


def test_case_14_a_call_without_markers(api, server):
    server.write("call:find{q:red, blue»,max:3}")
    reply = api.both_ways(tools={"find": {"properties": {"q": TEXT, "max": {"type": "integer"}}}})
    assert (reply.text, reply.calls, reply.finish) == ("", [("find", {"q": "red, blue", "max": 3})], "tool_calls")


def test_case_15_arguments_stream_under_their_index(server):
    server.write("[CALL lamp{id:1}[END CALL][CALL lamp{id:2}[END CALL]")
    *chunks, _ = events(Chat(server).post(tools=LAMP, extra={"stream": True}))
    parts = [part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [part["index"] for part in parts if "id" in part] == [0, 1]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks if chunk["choices"][0]["finish_reason"]] == [
        "tool_calls"
    ]
    server.write("[CALL say{text:«one two three»}[END CALL]")
    *chunks, _ = events(Chat(server).post(tools={"say": {"properties": {"text": TEXT}}}, extra={"stream": True}))
    parts = [part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [part["function"]["arguments"] for part in parts] == ['{"text":"', "one", " two", " three", '"', "}"]


@WITH_TOOL_CHOICE
@pytest.mark.parametrize("choice", ["required", "check"])
def test_case_16_a_required_call_is_never_prose(api, server, choice):
    server.write("Good morning to you too!")
    reply = api.both_ways("Good morning", tools={"check": OK}, choice=choice)
    assert (reply.text, reply.finish) == ("", "tool_calls")
    assert reply.calls in ([("check", {"ok": True})], [("check", {"ok": False})])


@WITH_TOOL_CHOICE
@pytest.mark.parametrize("written", ["[CALL lamp{id:1}[END CALL]", "call:lamp{id:1}\n"])
def test_no_calls_or_only_one(api, server, written):
    server.write(written * 2)
    assert api.both_ways(tools=LAMP, choice="none").calls == []
    assert api.both_ways(tools=LAMP, parallel=False).calls == [("lamp", {"id": 1})]
    assert server.prompt(0) == server.prompt()


def test_case_17_a_call_cut_short(api, server):
    tools, messages = {"read": {"properties": {"path": TEXT}}}, [{"role": "user", "content": "Read."}]
    limit = len(server.write("[CALL read{path:«no"))
    reply = api.both_ways(messages, tools=tools, limit=limit)
    assert (reply.finish, reply.text) == ("length", "")
    assert reply.calls == {Ollama: [], Messages: [("read", {})]}.get(type(api), [("read", None)])
    server.write("Sorry.")
    assert api.ask([*messages, *reply.history, {"role": "user", "content": "Again."}], tools=tools).text == "Sorry."
    assert ('{"path":"no' in server.prompt()) == isinstance(api, Chat)


def test_case_18_no_thought_with_thinking_on(api, server):
    server.write("Hello.")
    reply = api.both_ways(think=True)
    assert (reply.reasoning, reply.text, "<|think|>" in server.prompt()) == ("", "Hello.", True)


@pytest.mark.parametrize("think", [False, True])
def test_case_19_a_schema_binds_after_the_thought(api, server, think):
    server.write("[THINK]Not JSON.[END]" * think + '{"ok": true} I hope that helps!')
    reply = api.both_ways(schema=OK, think=think)
    assert (json.loads(reply.text), reply.reasoning, reply.finish) == ({"ok": True}, "Not JSON." * think, "stop")
    assert ("<|think|>" in server.prompt()) == think


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"thinking": {"type": "disabled"}, "thinking_budget": 9}, False),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning": {"effort": "low"}}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"think": True}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_case_19_thinking_is_off_unless_asked_for(server, fields, thinks):
    assert server.chat(**fields).is_success
    assert ("<|think|>" in server.prompt()) == thinks


@pytest.mark.parametrize(
    ("protocol", "fields", "budget"),
    [
        (Chat, {"think": True, "thinking_budget": 6}, 6),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 6}}, 6),
        (Responses, {"reasoning": {"effort": "minimal"}}, 256),
        (Ollama, {"think": "minimal"}, 256),
    ],
)
def test_a_thought_ends_at_its_budget(server, protocol, fields, budget):
    server.write("[THINK]" + " hm" * (budget + 2))
    text = protocol(server).post(extra=fields).text
    assert f'"{" hm" * (budget - 2)}"' in text  # the label takes two tokens
    assert f'"{" hm" * 3}"' in text  # the answer, after the token that was replaced by the thought's end


def test_json_object_and_plain_completions(server):
    server.write('{"a": [1]} and more')
    kind = {"response_format": {"type": "json_object"}}
    assert server.chat(**kind).json()["choices"][0]["message"]["content"] == '{"a": [1]}'
    assert server.complete("a", **kind).json()["choices"][0]["text"] == '{"a": [1]}'
    assert Ollama(server).ask(schema="json").text == '{"a": [1]}'


@WITH_TOOL_CHOICE
@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"tools": LAMP, "choice": "other"}, "'other'"),
        ({"choice": "required"}, "no tools"),
        ({"tools": {"a{b": {}}}, "'a{b'"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"tools": {"f": json.loads('{"a":' * 70 + "1" + "}" * 70)}}, "nests"),
    ],
)
def test_what_cannot_be_done_is_named(api, server, question, words):
    response = api.post(**question)
    assert (response.status_code, words in api.message(response.json()), server.model.steps) == (400, True, [])


@pytest.mark.parametrize("api", [Chat, Responses], indirect=True)
def test_allowed_tools_narrow_the_calls_but_not_the_prompt(api, server):
    tools = {"first": {}, "second": {}}
    allowed = {"mode": "required", "tools": api.request("hi", tools={"second": {}})["tools"]}
    choice = {"type": "allowed_tools"} | (allowed if isinstance(api, Responses) else {"allowed_tools": allowed})
    server.write("[CALL first{}[END CALL]")
    reply = api.send(api.request("hi", tools=tools) | {"tool_choice": choice}, stream=False)
    assert ({name for name, _ in reply.calls}, "declaration:first" in server.prompt()) == ({"second"}, True)


def test_a_grammar_that_fails_midway_never_passes_for_a_reply(server, monkeypatch):
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_items_in_row=60))
    wide = {"type": "object", "properties": {f"p{i}": TEXT for i in range(200)}}
    server.write('{"inner": {"p1": "a"}}')
    response = Chat(server).post(schema={"type": "object", "properties": {"inner": wide}, "required": ["inner"]})
    assert (response.status_code, "to the end" in response.json()["error"]["message"]) == (400, True)
    assert server.model.steps
