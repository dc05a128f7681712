"""The same chat in each of the four protocols, for load tests and benchmarks."""

import json

PROTOCOLS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "ollama": "/api/chat",
}


def body_for(protocol, messages, count, stream=True, tools=(), schema=None, temperature=0):
    """`tools` are OpenAI's function objects."""
    wrapped = [{"type": "function", "function": tool} for tool in tools]
    shared = {"stream": stream, "temperature": temperature}
    if protocol == "chat":
        form = schema and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return shared | {"messages": messages, "max_tokens": count, "tools": wrapped, "response_format": form}
    if protocol == "responses":
        text = schema and {"format": {"type": "json_schema", "name": "reply", "schema": schema}}
        flat = [{"type": "function"} | tool for tool in tools]
        return shared | {"input": messages, "max_output_tokens": count, "tools": flat, "text": text}
    if protocol == "messages":
        output = schema and {"format": {"type": "json_schema", "schema": schema}}
        own = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools]
        return shared | {"messages": messages, "max_tokens": count, "tools": own, "output_config": output}
    options = {"num_predict": count, "temperature": temperature}
    return {"stream": stream, "messages": messages, "tools": wrapped, "format": schema, "options": options}


def text_of(protocol, response, stream):
    """Return the reply's text, and fail on an error within a stream."""
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    items = [json.loads(line) for line in lines if line.startswith("{")]
    assert items and not any(item.get("error") for item in items), response.text[-500:]
    if protocol == "chat":
        return "".join(item["choices"][0]["delta" if stream else "message"].get("content") or "" for item in items)
    if protocol == "responses":
        output = (items[-1]["response"] if stream else items[0])["output"]
        return "".join(part["text"] for item in output if item["type"] == "message" for part in item["content"])
    if protocol == "messages":
        blocks = [item.get("delta", {}) for item in items] if stream else items[0]["content"]
        return "".join(block.get("text", "") for block in blocks)
    return "".join(item["message"]["content"] for item in items)
