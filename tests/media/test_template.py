"""Where files land in a prompt, with Google's tokenizer and template."""

import pytest

from iron_serve.chat.conversation import Conversation, Message, ToolCall
from iron_serve.chat.template import ChatTemplate
from iron_serve.errors import RequestError
from iron_serve.media.attachment import Attachment
from iron_serve.media.prompt import MARKERS

A, B, C = (Attachment("image", b".", name) for name in "abc")
SOUND = Attachment("audio", b".", "sound")
CALLS = ToolCall("1", "look", {}), ToolCall("2", "look", {})


def test_files_keep_their_places_and_order(gemma):
    tokenizer, text = gemma
    template = ChatTemplate(text, tokenizer)
    conversation = Conversation(
        [
            Message("user", ("One", "two", A, "three")),
            Message("assistant", tool_calls=CALLS),
            Message("tool", (C,), tool_call_id="2"),
            Message("tool", ("x", SOUND, "y", B), tool_call_id="1"),
        ]
    )
    prompt = b"".join(map(tokenizer.spelling, template.encode(conversation))).decode()
    result = '<|tool_response>response:look{{value:<|"|>{}<|"|>}}<tool_response|>'.format
    assert prompt.startswith("<bos><|turn>user\nOne\ntwo<|image|>three<turn|>")
    assert prompt.endswith(result("x\ny") + "<|audio|><|image|>" + result("") + "<|image|>")
    assert template.attachments(conversation) == [A, SOUND, B, C]
    assert tokenizer.controls.keys() >= {marker for markers in MARKERS.values() for marker in markers}


def test_the_file_that_another_template_drops_is_found_among_its_like(gemma):
    tokenizer, text = gemma
    source = "{% for m in messages if m.role == 'user' %}{% for _ in m.content %}<|image|>{% endfor %}{% endfor %}"
    template = ChatTemplate(text.model_copy(update={"template": source}), tokenizer)
    for dropped in A, B, C:
        messages = [Message("assistant" if file is dropped else "user", (file,)) for file in (A, B, C)]
        with pytest.raises(RequestError, match="has no place") as caught:
            template.encode(Conversation(messages))
        assert caught.value.param == dropped.part
