import numpy as np
import openai
import pytest

from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.support import tiny
from tests.support.logits import log_softmax
from tests.support.scripted import spelt
from tests.support.servers import events, in_thread

HI = [{"role": "user", "content": "hi"}]


def both_ways(server, **fields):
    """Return the plain reply's choice, having checked that the stream tells the same."""
    plain = server.chat(**fields).json()
    *chunks, usage, done = events(server.chat(stream=True, stream_options={"include_usage": True}, **fields))
    [choice], deltas = plain["choices"], [chunk["choices"][0]["delta"] for chunk in chunks]
    for key in "content", "reasoning_content":
        assert "".join(delta.get(key, "") for delta in deltas) == choice["message"].get(key, "")
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [
        choice["finish_reason"]
    ]
    assert (deltas[0]["role"], usage["choices"], usage["usage"], done) == ("assistant", [], plain["usage"], "[DONE]")
    assert len({chunk["id"] for chunk in [*chunks, usage]}) == 1
    return choice


def test_case_7_the_stream_is_the_plain_reply(server):
    server.model.script = spelt("Grüße 🌍\u2028!")
    choice = both_ways(server)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Grüße 🌍\u2028!", "stop")
    assert all("usage" not in chunk for chunk in events(server.chat(stream=True))[:-1])


def test_a_character_cut_by_the_limit_is_replaced(server):
    server.model.script = spelt("a🌍")
    assert both_ways(server, max_tokens=3)["message"]["content"] == "a\ufffd"


@pytest.mark.parametrize(
    ("written", "sent"), [("ok\nResult: 5", "ok"), ("ok\nRest", "ok\nRest"), ("ok\nRes", "ok\nRes")]
)
def test_case_8_stop_strings(server, written, sent):
    server.model.script = spelt(written)
    choice = both_ways(server, stop=[*"12346789", "\nResult:"])
    assert (choice["message"]["content"], choice["finish_reason"]) == (sent, "stop")


@pytest.mark.parametrize("stop", [1, 106, 50])
def test_stop_tokens_and_ignore_eos(server, stop):
    server.model.script = [*spelt("a"), stop, *spelt("b")]
    assert both_ways(server)["message"]["content"] == "a"
    choice = both_ways(server, ignore_eos=True, max_tokens=5)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("ab", "length")


@pytest.mark.parametrize(
    ("thought", "reasoning"), [("thought\nHm.", "Hm."), ("though not", "though not"), ("tho", "tho")]
)
def test_thoughts_are_kept_out_of_the_answer(server, thought, reasoning):
    server.model.script = [100, *spelt(thought), 101, *spelt("Yes.")]
    message = both_ways(server, chat_template_kwargs={"enable_thinking": True}, stop="Hm")["message"]
    assert (message["reasoning_content"], message["content"]) == (reasoning, "Yes.")
    assert server.model.prompts[0][1:6] == spelt("think")


def test_case_9_an_engine_fault(server):
    server.model.script = [*spelt("abc"), MemoryError("out of memory")]
    *chunks, last = events(server.chat(stream=True))
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["", "a", "b", "c"]
    assert "out of memory" in last["error"]["message"]
    with pytest.raises(openai.InternalServerError):
        server.sdk.chat.completions.create(model="fake", messages=HI)
    server.model.script = spelt("fine")
    assert both_ways(server)["message"]["content"] == "fine"


def test_choices_and_seeds(tiny_server):
    def texts(**settings):
        settings = {"model": "e2b", "messages": HI, "n": 3, "max_tokens": 12} | settings
        plain = tiny_server.sdk.chat.completions.create(**settings)
        return [choice.message.content for choice in plain.choices]

    assert len(set(first := texts(seed=4))) == 3
    assert texts(seed=4) == first != texts(seed=5)
    assert texts(seed=4, n=1) == first[:1]
    assert texts() != texts()
    streamed = [""] * 3
    for chunk in tiny_server.sdk.chat.completions.create(
        model="e2b", messages=HI, n=3, max_tokens=12, seed=4, stream=True
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == first


def test_a_batch_of_prompts(tiny_server):
    def texts(prompt):
        return [choice["text"] for choice in tiny_server.complete(prompt, n=2, seed=1, max_tokens=6).json()["choices"]]

    assert texts(["a", "bc"]) == texts("a") + texts("bc")


def test_logprobs_are_the_models_own(tiny_folders):
    want = log_softmax(tiny.golden_logits("llama")[-1])
    with in_thread(lambda: load_service(Settings(str(tiny_folders["llama"]), bits=16))) as client:
        settings = {"temperature": 0.3, "logit_bias": {"9": 100}, "frequency_penalty": 1, "max_tokens": 1}
        got = (
            client.sdk.completions.create(model="llama", prompt=tiny.tokens(), logprobs=20, **settings)
            .choices[0]
            .logprobs
        )
    assert (got.tokens, got.text_offset) == ([" w9"], [0])
    np.testing.assert_allclose(
        [*got.token_logprobs, *got.top_logprobs[0].values()], [want[9], *np.sort(want)[:-21:-1]], atol=0.01
    )


def test_chat_logprobs_spell_the_reply(server):
    server.model.script = spelt("é!")
    choice = server.sdk.chat.completions.create(
        model="fake", messages=HI, logprobs=True, top_logprobs=2, max_tokens=3
    ).choices[0]
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode() == "é!"
    assert [[top.logprob for top in token.top_logprobs] for token in choice.logprobs.content] == [[0, -100]] * 3
