"""Waiting, cancelling and crowding. A gate holds the engine inside a step, so nothing here depends on speed."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from iron_serve.loading import load_service
from iron_serve.server import transport
from iron_serve.settings import Settings
from tests.support.scripted import spelt
from tests.support.servers import in_thread, wait_until


def start(server, prompt, **fields):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt} | fields))
    return connection


def test_case_10_a_waiting_stream_gets_headers_and_comments(server, monkeypatch):
    assert transport.KEEP_ALIVE_SECONDS <= 10
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.02)
    server.model.script = spelt("a")
    server.model.gate.clear()
    with server.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines)[0] for _ in range(3)] == [":"] * 3
        server.model.gate.set()
        assert '"text": "a"' in "".join(lines)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "steps"), [([9] * 400, 1), ([9], 3)], ids=["prefill", "decode"])
def test_case_24_dropped_work_ends_within_a_step(server, stream, prompt, steps):
    model, engine = server.model, server.engine

    def script(index):
        if index == 1:
            model.gate.clear()
        return 9

    model.script = script
    if steps == 1:
        model.gate.clear()
    connections = [start(server, prompt, stream=stream)]
    wait_until(lambda: len(model.steps) == steps)
    connections += [start(server, [8] * 50, stream=stream) for _ in range(29)]
    wait_until(lambda: len(engine.sequences) == 30)
    sequences = engine.sequences
    for connection in connections:
        connection.close()
    wait_until(lambda: all(sequence.ended for sequence in sequences))
    model.script = []
    model.gate.set()
    assert server.complete([7]).is_success
    assert model.steps[steps:] == [[[2, 7]]]
    wait_until(lambda: not engine.sequences and not transport._watchers)
    assert all(sequence.kv is None for sequence in sequences)


def test_case_25_requests_during_a_stream_and_a_full_queue(serve_scripted):
    server = serve_scripted(most_sequences=7)
    server.model.script = spelt("abcdefgh")
    server.model.gate.clear()
    stream = start(server, "a", stream=True)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(server.complete, "a", max_tokens=count) for count in range(1, 7)]
        wait_until(lambda: len(server.engine.sequences) == 7)
        assert server.http.get("/health").status_code == 200
        refused = server.complete("a", stream=True)
        assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
        server.model.gate.set()
    assert [reply.result().json()["choices"][0]["text"] for reply in replies] == ["abcdef"[:n] for n in range(1, 7)]
    assert stream.getresponse().read().endswith(b"data: [DONE]\n\n")
    stream.close()


def test_health_is_200_only_when_ready(tiny_folders):
    go = threading.Event()
    with in_thread(lambda: go.wait() and load_service(Settings(str(tiny_folders["llama"]))), wait=False) as client:
        assert client.http.get("/health").status_code == client.chat().status_code == 503
        go.set()
        wait_until(lambda: client.http.get("/health").status_code == 200)
