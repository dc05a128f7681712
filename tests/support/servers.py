"""Real servers on loopback: in a thread around a given Service, or the command itself."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx2
import openai

from iron_serve.server.access import Access
from iron_serve.server.run import Server, listen

COMMAND = [sys.executable, "-m", "iron_serve"]
LOAD_SECONDS = 600  # a full-size model may have to be converted first


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=60, trust_env=False)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=self.http)

    def chat(self, content="hi", **fields):
        return self.http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]} | fields
        )

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt} | fields)


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    payloads = re.findall(r"^data: (.*)\n\n", response.text, re.MULTILINE)
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def in_thread(load, access=None, wait=True):
    listener = listen("127.0.0.1", 0)
    server, client = Server(access or Access(), load), Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
    thread = threading.Thread(target=server.serve_on, args=[listener])
    thread.start()
    try:
        wait_until(lambda: not wait or client.http.get("/health").is_success, LOAD_SECONDS)
        yield client
    finally:
        client.http.close()
        server.should_exit = True
        thread.join()


@contextmanager
def command(*arguments, program=COMMAND, cwd=None, **environment):
    """Yield a client, with the process and what it has logged so far."""
    words = [*program, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, encoding="utf-8", errors="replace", env=os.environ | environment, cwd=cwd
    ) as process:
        try:
            log = ""
            while not (ready := re.search(r"Serving at (\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            client = Client(ready[1])
            client.process, client.log = process, log
            wait_until(lambda: client.http.get("/health").is_success)
            with closing(client.http):
                yield client
        finally:
            process.terminate()


def refusal(*arguments, **environment):
    """Run the command, which must fail, and return the one line that it prints."""
    words = [*COMMAND, "--port", "0", *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, timeout=120)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line
