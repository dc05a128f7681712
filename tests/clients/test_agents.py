"""Requests in the shapes that Codex CLI, Claude Code, opencode and Ollama's clients send, and what they look for."""

import logging

import pytest

from tests.clients.protocols import Messages, Ollama, Responses
from tests.support.scripted import gemma_syntax
from tests.support.servers import events

PATH = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}


def texts(kind, *words, **fields):
    return [{"type": kind, "text": text, **fields} for text in words]


def test_case_4_codex(server, caplog):
    caplog.set_level(logging.INFO)
    read = {"type": "function", "name": "read", "description": "Reads.", "strict": False, "parameters": PATH}
    body = {
        "instructions": "Be a coder.",
        "input": [
            {"type": "message", "id": "m1", "role": "developer", "content": texts("input_text", "Skills.", "Rules.")},
            {"type": "message", "id": "m2", "role": "user", "content": texts("input_text", "Fix it.")},
        ],
        "tools": [
            read,
            {"type": "namespace", "name": "files", "description": "Of files.", "tools": [read]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: LINE+"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": "t"},
        "store": False,
        "stream": True,
    }
    written = "[THINK]Hm.\n[END][CALL files.read{path:«a»}[END CALL][CALL patch{input:«+x\n»}[END CALL]"
    server.write(written)
    stream = events(server.http.post("/v1/responses", json=body))
    _, call, patch = items = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert (stream[-1]["type"], stream[-1]["response"]["output"]) == ("response.completed", items)
    assert stream[-1]["response"]["usage"]["output_tokens_details"] == {"reasoning_tokens": 6}
    assert (call["namespace"], call["name"], call["arguments"]) == ("files", "read", '{"path":"a"}')
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "+x\n")
    assert server.prompt().startswith("<bos><|turn>system\nBe a coder.\nSkills.\nRules.<|tool>declaration:read{")
    assert all(words in server.prompt() for words in ("Of files.", "start: LINE+"))
    assert "web_search" in caplog.text
    assert "web_search" not in server.prompt()

    body["input"] += items + [
        {"type": f"{i['type']}_output", "call_id": i["call_id"], "output": "ok"} for i in items[1:]
    ]
    server.http.post("/v1/responses", json=body)
    assert server.prompt(1).startswith(server.prompt(0) + gemma_syntax(f"{written}<|tool_response>response:files.read"))


@pytest.mark.parametrize("fields", [{"previous_response_id": "resp_1"}, {"background": True}, {"truncation": "auto"}])
def test_responses_keeps_no_state(server, fields):
    assert Responses(server).post(extra=fields).json()["error"]["param"] == next(iter(fields))


def test_cases_3_and_23_claude_code(server):
    def ask(stamp, messages):
        body = {
            "model": "fixed-name",
            "system": texts("text", f"x-anthropic-billing-header: cch={stamp};", "Be a coder.", cache_control={}),
            "messages": messages,
            "tools": [
                {"name": "Find", "input_schema": PATH | {"$schema": "https://json-schema.org/draft/2020-12/schema"}},
                {"name": "Fetch", "input_schema": PATH, "defer_loading": True},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            "metadata": {"user_id": "u"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "max_tokens": 32000,
        }
        reply = server.http.post("/v1/messages?beta=true", json=body).json()
        count = server.http.post("/v1/messages/count_tokens?beta=true", json=body).json()
        assert count == {"input_tokens": len(server.model.prompts[-1])}
        return reply

    server.write(written := "[THINK]Hm.\n[END]Looking.[CALL Find{path:«a»}[END CALL]")
    messages = [{"role": "user", "content": texts("text", "Note.", "Go.")}, {"role": "system", "content": "On Linux."}]
    reply = ask(11111, messages)
    assert server.prompt().startswith("<bos><|turn>system\n<|think|>\nBe a coder.<|tool>")
    assert server.prompt().endswith("<|turn>user\nNote.\nGo.<turn|>\n<|turn>system\nOn Linux.<turn|>\n<|turn>model\n")

    found = [{"type": "tool_reference", "tool_name": "Fetch"}]
    result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": found}
    ask(22222, [*messages, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}])
    assert server.prompt(1).startswith(server.prompt(0) + gemma_syntax(written))
    assert "The tool Fetch is now available." in server.prompt(1)


def test_anthropic_counts_past_the_context_continues_and_names_its_stop(server):
    sdk, long = Messages(server).sdk, [{"role": "user", "content": "word " * 700}]
    assert sdk.messages.count_tokens(model="fake", messages=long).input_tokens == 709
    assert Messages(server).post(long).json()["error"]["message"].startswith("prompt is too long")
    server.write(" blue. And")
    messages = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "It is"}]
    reply = sdk.messages.create(model="fake", messages=messages, max_tokens=9, stop_sequences=["!", "."])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" blue", "stop_sequence", ".")
    assert server.prompt().endswith("Sky?<turn|>\n<|turn>model\nIt is")


def test_opencode(server):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
    messages = [
        {"role": "system", "content": "Be a coder."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "<path>a</path>"},
    ]
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": PATH}}]
    fields = {"tool_choice": "auto", "max_tokens": 8192, "stream": True, "stream_options": {"include_usage": True}}
    *_, usage, _ = events(server.chat(messages=messages, tools=tools, **fields))
    assert usage["usage"]["prompt_tokens"] == len(server.model.prompts[0])
    assert server.prompt().endswith(
        gemma_syntax("[END]Looking.[CALL read{path:«a»}[END CALL]<|tool_response>response:read{value:«<path>a</path>»}")
        + "<tool_response|>"
    )


def test_ollama_describes_the_model(server):
    sdk = Ollama(server).sdk
    assert [model.model for model in sdk.list().models] == [model.model for model in sdk.ps().models] == ["fake"]
    shown = sdk.show("fake:latest")
    assert (shown.capabilities, shown.modelinfo["gemma4.context_length"]) == (["completion", "tools", "thinking"], 512)
    assert server.http.post("/api/show", json={"name": "other"}).status_code == 404
    assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))
    assert sdk.generate("fake").done_reason == sdk.chat("fake").done_reason == "load"
    assert server.model.steps == []


def test_ollama_generates(server):
    sdk = Ollama(server).sdk
    server.write("[THINK]Hm.[END]Blue.")
    chunks = list(sdk.generate("fake", "Sky?", system="Be brief.", think=True, stream=True, options={"num_ctx": 8192}))
    assert ["".join(chunk.get(key) or "" for chunk in chunks) for key in ("thinking", "response")] == ["Hm.", "Blue."]
    assert 0 < chunks[-1].eval_duration < chunks[-1].total_duration
    assert "Be brief.<turn|>\n<|turn>user\nSky?" in server.prompt()
    server.write(" blue")
    reply = sdk.generate("fake", "The sky is", raw=True, logprobs=True)
    assert (reply.response, reply.logprobs[0].token, server.prompt()) == (" blue", " blue", "<bos>The sky is")
    for name, value in ("template", "{{ .Prompt }}"), ("suffix", "x"), ("context", [1]), ("images", ["AA=="]):
        assert name in server.http.post("/api/generate", json={"prompt": "a", name: value}).json()["error"]
