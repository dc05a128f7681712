"""POST /v1/audio/transcriptions through OpenAI's SDK: the real audio tower, and a model that writes to a script."""

import openai
import pytest

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from iron_serve.weights.packed import load_weights
from tests.media.samples import HIDDEN
from tests.support.scripted import ScriptedModel, spelt
from tests.support.servers import in_thread
from tests.support.talkers import prompt_text
from tests.support.tiny_towers import file, sound, wav_file

SHORT, LONG = ("a.wav", file("speech")), ("long.wav", wav_file(sound(65 * 16000)))


@pytest.fixture(scope="module")
def server(folder, device):
    weights, engine = load_weights(folder, 16), Engine(ScriptedModel(context=1024), 10**6)
    tokenizer, towers = (
        Tokenizer(weights.tokenizer, weights.text.controls),
        Towers(TowerFiles(folder, HIDDEN), device, 8),
    )
    with in_thread(lambda: Service(["fake"], engine, tokenizer, weights.text, towers)) as client:
        client.model = engine.model
        yield client


def transcribe(server, recording, replies, **fields):
    scripts = (spelt(reply) if isinstance(reply, str) else reply for reply in replies)
    server.model.prompts, server.model.respond = [], lambda prompt: next(scripts)
    return server.sdk.audio.transcriptions.create(**{"model": "fake", "file": recording} | fields)


def test_json_and_text(server):
    reply = transcribe(server, SHORT, [" Grüße.\n"], language="de", prompt="Ryzen <|audio|>", temperature=0.1)
    [prompt] = server.model.prompts
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("Grüße.", len(prompt), 11)
    assert ": de\n" in prompt_text(prompt) and "Ryzen <|audio|>" in prompt_text(prompt)
    assert transcribe(server, SHORT, ["Hello."], response_format="text") == "Hello.\n"


def test_a_recording_longer_than_the_context_goes_by_windows(server):
    replies = ["One  two. \n", " ", "\nThree."]
    whole = transcribe(server, LONG, replies)
    heard = [[token for token in prompt if token < 0] for prompt in server.model.prompts]
    assert [len(set(tokens)) for tokens in heard] == [1, 1, 1] and len({tokens[0] for tokens in heard}) == 3
    assert sum(map(len, heard)) == pytest.approx(65 * 25, abs=3)
    *deltas, done = transcribe(server, LONG, replies, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == whole.text == "One  two. Three."
    assert (done.type, done.usage.total_tokens) == ("transcript.text.done", whole.usage.total_tokens)


def test_a_failure_in_a_later_window_ends_the_stream_with_an_error(server):
    stream = transcribe(server, LONG, ["A", [RuntimeError("broken")]], stream=True)
    assert next(stream).delta == "A"
    with pytest.raises(openai.APIError) as caught:
        next(stream)
    assert caught.value.code == "engine_error"


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"file": ("a.wav", b"not a sound"), "stream": True}, 400, "file"),
        ({"file": ("a.wav", b"")}, 400, "file"),
        ({"response_format": "srt"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "timestamp_granularities[]"),
        ({"include": ["logprobs"]}, 400, "include[]"),
        ({"temperature": -1}, 400, "temperature"),
        ({"model": "whisper-1"}, 404, "model"),
    ],
)
def test_refusals_name_the_field(fields, status, param, server):
    with pytest.raises(openai.APIStatusError) as caught:
        transcribe(server, SHORT, [], **fields)
    assert (caught.value.status_code, caught.value.param) == (status, param)


def test_a_body_without_a_file(server):
    path, broken = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=x"}
    for body in {"json": {"file": "a.wav"}}, {"files": {"file": (None, "a.wav")}}:
        assert server.http.post(path, **body).json()["error"]["param"] == "file"
    assert server.http.post(path, content=b"--y\r\nnonsense", headers=broken).status_code == 400
