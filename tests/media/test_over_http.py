"""The tiny model with towers, served at 16 bits, against transformers and in every protocol."""

import json
from unittest.mock import patch

import numpy as np
import pytest

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.loading import load_service
from iron_serve.media.audio import AudioGraph
from iron_serve.media.vision import VisionGraph
from iron_serve.settings import Settings
from tests.clients.conftest import add_tool_controls
from tests.clients.protocols import Chat
from tests.support import tiny_towers
from tests.support.image_requests import data_url, with_image
from tests.support.servers import in_thread
from tests.support.tiny_towers import IMAGES, PROMPTS, SOUNDS, golden, image_file, picture


def serving(folder):
    return in_thread(lambda: load_service(Settings(str(folder), device="cpu", bits=16, threads=1, aliases=("fake",))))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as client:
        yield client


@pytest.fixture(scope="module")
def google(gemma4_file, tmp_path_factory):
    """The same model with Google's template."""
    folder = tiny_towers.write_folder(tmp_path_factory.mktemp("google") / "e2b")
    (folder / "chat_template.jinja").write_bytes(gemma4_file("e2b/chat_template.jinja").read_bytes())
    add_tool_controls(folder)
    with serving(folder) as client:
        yield client


@pytest.fixture
def encodings():
    """Return a function that counts the images and recordings that the towers have encoded in this test."""
    with (
        patch.object(VisionGraph, "encode", autospec=True, side_effect=VisionGraph.encode) as see,
        patch.object(AudioGraph, "encode", autospec=True, side_effect=AudioGraph.encode) as hear,
    ):
        yield lambda: see.call_count + hear.call_count


def image(data, detail="low"):
    return {"type": "image_url", "image_url": {"url": data_url(data), "detail": detail}}


def audio(data):
    return {"type": "input_audio", "input_audio": {"data": data_url(data).partition(",")[2], "format": "m4a"}}


def part(name):
    if name in IMAGES:
        return image(tiny_towers.file(name), IMAGES[name][2])
    return audio(tiny_towers.file(name)) if name in SOUNDS else {"type": "text", "text": name}


def ask(server, content, **fields):
    return server.chat(content, max_tokens=1, temperature=0, top_logprobs=20, **fields).raise_for_status().json()


def top(reply):
    return reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_counts_and_log_probabilities_are_transformers(prompt, server, folder):
    reply, logits = ask(server, list(map(part, PROMPTS[prompt]))), golden()[f"{prompt} logits"][-1]
    assert reply["usage"]["prompt_tokens"] == golden()[f"{prompt} length"]
    spelling = Tokenizer(folder / "tokenizer.json", ["<bos>"]).spelling
    want = {spelling(token): score for token, score in enumerate(logits - np.logaddexp.reduce(logits))}
    gaps = [candidate["logprob"] - want[bytes(candidate["bytes"])] for candidate in top(reply)]
    error = np.sqrt(np.mean(np.square(gaps)))
    print(f"{prompt}: log-probabilities differ by {error:.4f}, where the logits spread by {logits.std():.1f}")
    assert error < 0.01 * logits.std()  # twice the logits' own bound, since the sum that normalises them errs too


def test_every_protocol_gives_the_model_the_same_prompt(google, encodings):
    url = data_url(image_file(picture(20, 30, seed=1)))
    replies = [protocol(google).ask(messages, limit=1) for protocol, messages, _ in reversed(with_image(url))]
    for first, *others in replies[:4], replies[4:]:  # from a tool, then from the user
        assert first.tokens[0] > 260
        assert [(r.tokens, r.cached) for r in others] == [(first.tokens, first.tokens[0] - 1)] * 3
    assert encodings() == 1
    messages = with_image(url)[2][1]
    counted = google.http.post("/v1/messages/count_tokens", json={"messages": messages}).json()
    assert counted == {"input_tokens": replies[-1].tokens[0]}
    body = {"prompt": "What?", "images": [url], "stream": False, "options": {"num_predict": 1}}
    assert google.http.post("/api/generate", json=body).json()["prompt_eval_cached_count"] == replies[-1].tokens[0] - 1
    assert "vision" in google.http.post("/api/show", json={"model": "fake"}).json()["capabilities"]


def test_results_that_come_out_of_order_keep_their_own_files(google):
    red, blue = (image(image_file(picture(20, 20, seed))) for seed in (2, 3))

    def answered(*results):
        calls = [{"id": name, "function": {"name": "look", "arguments": json.dumps({"at": name})}} for name in "ab"]
        messages = [{"role": "tool", "tool_call_id": name, "content": content} for name, content in results]
        return ask(google, "", messages=[{"role": "assistant", "tool_calls": calls}, *messages])

    first = answered(("a", [red, part("speech")]), ("b", [blue]))
    shuffled = answered(("b", [blue]), ("a", [red, part("speech")]))
    swapped = answered(("a", [blue, part("speech")]), ("b", [red]))
    assert cached(shuffled) == first["usage"]["prompt_tokens"] - 1
    assert swapped["usage"]["prompt_tokens"] == first["usage"]["prompt_tokens"] > cached(swapped) + 2 * 64


def test_a_follow_up_encodes_nothing_and_another_image_never_hits(server, encodings):
    pixels, sound = picture(384, 384, seed=4), audio(tiny_towers.wav_file(tiny_towers.sound(8000, seed=4)))
    question = {"role": "user", "content": [image(image_file(pixels)), sound, part("What?")]}
    first = ask(server, "", messages=[question])
    assert encodings() == 2
    turns = [question, {"role": "assistant", "content": "Waves."}, {"role": "user", "content": "Why?"}]
    assert cached(ask(server, "", messages=turns)) >= first["usage"]["prompt_tokens"] - len("model\n")
    assert cached(ask(server, "", messages=[{"role": "system", "content": "New."}, question])) < 10
    assert encodings() == 2
    pixels[0, 0, 0] ^= 1
    assert cached(ask(server, [image(image_file(pixels)), sound, part("What?")])) < 10
    assert encodings() == 3


def test_a_placeholder_in_text_stays_text(server):
    typed, plain = (ask(server, [part("icon"), part(text)]) for text in ("<|image|>", "123456789"))
    assert typed["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_choices_penalties_and_drafts_pass_over_media(server):
    reply = server.chat([part("icon"), part("icon")], n=2, max_tokens=8, repetition_penalty=1.1, ignore_eos=True)
    assert reply.json()["usage"]["completion_tokens"] == 16


def test_a_bad_file_is_named_in_every_protocol(server):
    for protocol, messages, place in with_image(data_url(tiny_towers.file("icon")[:200])):
        response = (api := protocol(server)).post(messages)
        assert response.status_code == 400
        assert f"The image in {place} cannot be decoded" in api.message(response.json())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (audio(b"RIFF...."), "is damaged"),
        ({"type": "input_audio", "input_audio": {}}, "is empty"),
        ({"type": "audio_url", "audio_url": {"url": "file:a.wav"}}, "opens no URL"),
        (image(tiny_towers.file("icon"), "huge"), "unknown detail"),
        (image(tiny_towers.file("icon"), "original"), "past the context"),
    ],
)
def test_other_refusals_name_the_part(content, cause, server):
    error = (response := server.chat([part("icon"), content])).json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert cause in error["message"]


def test_a_file_that_the_template_would_drop_is_named(google):
    user = {"role": "user", "content": [part("icon"), part("icon")]}
    response = Chat(google).post([{"role": "system", "content": [part("Look."), part("icon")]}, user])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[0].content[1]")
    url = data_url(tiny_towers.file("icon"))
    messages = [{"role": role, "content": "a", "images": [url]} for role in ("user", "assistant")]
    response = google.http.post("/api/chat", json={"messages": messages})  # which continues the last message
    assert "messages[1].images[0] has no place" in response.json()["error"]


def test_a_gemma_without_towers_names_the_part(tmp_path):
    with serving(tiny_towers.write_folder(tmp_path / "e2b", towers={})) as server:
        for name in "icon", "speech":
            error = (response := server.chat([part("a"), part(name)])).json()["error"]
            assert (response.status_code, error["param"]) == (400, "messages[0].content[1]")
            assert "include no" in error["message"]
        assert "vision" not in server.http.post("/api/show", json={"model": "fake"}).json()["capabilities"]
