import os
import socket
import sys

import pytest

from tests.conftest import SMOLLM2
from tests.support.gguf_files import write_gguf
from tests.support.servers import command, refusal


def test_a_trained_model_answers_through_the_openai_sdk():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with command("--model", SMOLLM2) as client:
        assert client.url.startswith("http://127.0.0.1:")
        assert client.sdk.models.list().data[0].context_length == 8192
        with client.sdk.chat.completions.stream(
            model=SMOLLM2, messages=messages, temperature=0, max_tokens=40
        ) as stream:
            pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert len(pieces) > 5
    assert "".join(pieces).startswith("The capital of France is Paris.")


def test_bad_models_get_one_line(tmp_path, tiny_folders):
    assert "missing.gguf" in refusal("--model", tmp_path / "missing.gguf")
    os.truncate(write_gguf(tmp_path / "cut.gguf", "llama"), 100_000)
    assert "cut.gguf is truncated" in refusal("--model", tmp_path / "cut.gguf")
    (tmp_path / "page.gguf").write_text("<html>")
    assert "page.gguf is not a GGUF file" in refusal("--model", tmp_path / "page.gguf")
    assert "limit is 1024" in refusal("--model", tiny_folders["llama"], "--context", 2000)


def test_a_port_in_use_gets_one_line(tiny_folders):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in refusal("--model", tiny_folders["llama"], "--port", port)


@pytest.mark.skipif(sys.platform == "win32", reason="terminate() gives a Windows process no warning")
def test_stopping_ends_a_stream_with_an_error_event(smollm2):
    with command("--model", smollm2) as client:
        with client.http.stream(
            "POST", "/v1/completions", json={"prompt": "a", "stream": True, "ignore_eos": True}
        ) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            client.process.terminate()
            assert "shutting_down" in list(lines)[-1]
        client.process.wait(30)
        assert "Traceback" not in client.process.stderr.read()
