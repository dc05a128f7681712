"""The whole server, on models that really compute."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.clients.protocols import Chat, Messages, Ollama, Responses
from tests.support.schemas import constrained_request, misfit
from tests.support.scripted import spelt
from tests.support.servers import in_thread

STORY = " ".join(f"line {number}" for number in range(240))


def test_the_worst_model_always_fits_its_schema(random_gemma):
    # Left alone, a random model hardly ever ends a string or a number.
    bias = dict.fromkeys([52, 50, *spelt('"}],')], 8) | dict.fromkeys(spelt(" \t\r\n"), -3)

    def ask(seed):
        body = constrained_request(seed) | {"logit_bias": bias, "temperature": 2, "top_k": 0, "max_tokens": 150}
        return body, random_gemma.http.post("/v1/chat/completions", json=body).json()["choices"][0]

    with ThreadPoolExecutor(8) as pool:
        ended = [pair for pair in pool.map(ask, range(200)) if pair[1]["finish_reason"] != "length"]
    assert len(ended) > 120
    assert [misfit(*pair) for pair in ended] == [None] * len(ended)


@pytest.mark.parametrize("protocol", [Chat, Responses, Messages])
def test_case_22_a_long_chat_survives_a_title_request(random_gemma, protocol):
    api, chat = protocol(random_gemma), [{"role": "user", "content": protocol.path + STORY}]
    first = api.ask(chat, limit=3)
    again = api.ask(chat, stream=True, limit=3)
    api.ask("Title this.", limit=3)
    later = api.ask([*chat, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}], limit=3)
    assert first.cached < 64 < 2000 < first.tokens[0]
    assert first.tokens[0] - 64 <= again.cached < first.tokens[0]
    assert first.tokens[0] - 64 <= later.cached < later.tokens[0]


def test_case_23_a_billing_header_does_not_defeat_the_cache(random_gemma):
    def usage(stamp):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", STORY[:600])]
        return Messages(random_gemma).post(limit=1, extra={"system": system}).json()["usage"]

    first, second = usage(11111), usage(22222)
    assert second["input_tokens"] <= 64 < 500 < first["input_tokens"]


def test_choices_count_a_shared_prefill_once(random_gemma):
    usage = random_gemma.chat("n" * 600, n=3, max_tokens=1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] < 64


def test_case_6_no_setting_outlives_its_request(random_gemma):
    def ask(think=False, **options):
        return (
            Ollama(random_gemma).post(think=think, extra={"options": options | {"num_predict": 20}}).json()["message"]
        )

    first = ask(temperature=0)
    assert ask(think=True, temperature=1.5, presence_penalty=2) != first == ask(temperature=0)


def test_a_model_without_call_tokens_has_schemas_but_no_tools(smollm2):
    schema = {"properties": {"capital": {"enum": ["Paris", "Rome"]}}, "required": ["capital"], "type": "object"}
    with in_thread(lambda: load_service(Settings(str(smollm2), aliases=["fake"], threads=1))) as server:
        api = Chat(server)
        reply = api.ask("What is the capital of France?", schema=schema | {"additionalProperties": False}, think=True)
        jsonschema.validate(json.loads(reply.text), schema)
        error = api.post(tools={"f": schema}).json()["error"]
        assert (error["param"], "cannot use tools" in error["message"]) == ("tools", True)
        assert Ollama(server).sdk.show("fake").capabilities == ["completion"]
