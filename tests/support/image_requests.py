"""An image in each place where a protocol lets one stand."""

import base64

from tests.clients.protocols import Chat, Messages, Ollama, Responses


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def with_image(url):
    """Return (protocol, messages, the image's place): first from the user, then in a tool's result."""
    source = (
        {"type": "base64", "data": url.partition(",")[2]} if url.startswith("data:") else {"type": "url", "url": url}
    )
    text = {"type": "text", "text": "What?"}
    chat = [{"type": "image_url", "image_url": {"url": url}}, text]
    responses = [{"type": "input_image", "image_url": url, "detail": "auto"}, text | {"type": "input_text"}]
    blocks = [{"type": "image", "source": source}, text]
    ollama = {"content": "What?", "images": [source.get("data", url)]}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": {}}}]}
    item = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    return [
        (Chat, [{"role": "user", "content": chat}], "messages[0].content[0]"),
        (Responses, [{"role": "user", "content": responses}], "input[0].content[0]"),
        (Messages, [{"role": "user", "content": blocks}], "messages[0].content[0]"),
        (Ollama, [{"role": "user"} | ollama], "messages[0].images[0]"),
        (Chat, [call, {"role": "tool", "tool_call_id": "a", "content": chat}], "messages[1].content[0]"),
        (
            Responses,
            [item, {"type": "function_call_output", "call_id": "a", "output": responses}],
            "input[1].output[0]",
        ),
        (Messages, [use, {"role": "user", "content": [result]}], "messages[1].content[0].content[0]"),
        (Ollama, [call, {"role": "tool"} | ollama], "messages[1].images[0]"),
    ]
