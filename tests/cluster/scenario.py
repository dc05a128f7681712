"""What test_on_ray.py runs inside its namespace: `iron-serve cluster`, used as a client would use it."""

import ipaddress
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx2
import psutil

from iron_serve.server.guards import MOST_BODY_BYTES
from tests.support.servers import Client, wait_until

PROGRAM = [sys.executable, "-m", "iron_serve", "cluster"]
BRIEF = {"max_tokens": 4, "max_output_tokens": 4, "options": {"num_predict": 4}}
# For each protocol: the field that holds the turns, and what only the end of a stream has.
PROTOCOLS = {
    "/v1/chat/completions": ("messages", "data: [DONE]"),
    "/v1/responses": ("input", '"usage": {'),
    "/v1/messages": ("messages", "event: message_stop"),
    "/api/chat": ("messages", '"done": true'),
}
ENDLESS = {"prompt": "a", "ignore_eos": True, "n": 64, "logprobs": 5}  # 64 full contexts


def turns(topic, count):
    later = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Go on."}]
    return [{"role": "user", "content": f"Tell me about {topic}. " * 12}, *later * (count - 1)]


def ask(client, topic, count):
    response = client.chat(messages=turns(topic, count), max_tokens=8, temperature=0).raise_for_status()
    reply = response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return response.headers["x-replica"], reply["choices"][0]["message"]["content"], cached


def conversations_stay_on_their_replicas(client):
    used = set()
    for path, (field, ending) in PROTOCOLS.items():
        for topic in range(6):
            bodies = [{field: turns(f"{path} {topic}", count), "stream": True, **BRIEF} for count in (1, 2, 3)]
            responses = [client.http.post(path, json=body).raise_for_status() for body in bodies]
            assert all(ending in response.text for response in responses), responses[0].text
            [replica] = {response.headers["x-replica"] for response in responses}
            used.add(replica)
    assert len(used) == 2
    with ThreadPoolExecutor(8) as pool:
        first = list(pool.map(lambda topic: ask(client, topic, 1), range(24)))
        second = list(pool.map(lambda topic: ask(client, topic, 2), range(24)))
    assert [replica for replica, _, _ in first] == [replica for replica, _, _ in second]
    assert all(cached >= 128 for _, _, cached in second), second
    named = [client.http.get("/health", headers={"X-Session-Id": "mine"}) for _ in range(12)]
    assert len({response.headers["x-replica"] for response in named}) == 1
    return second


def the_guards_hold(client):
    assert client.http.get("/health", headers={"Host": "example.com"}).status_code == 403
    assert client.http.get("/health", headers={"Origin": "https://example.com"}).status_code == 403
    assert client.http.post("/api/chat", content=b" " * (MOST_BODY_BYTES + 1)).status_code == 413
    assert client.http.post("/v1/messages", content=b"{").json()["type"] == "error"
    assert client.http.get("/-/routes").status_code == 404


def rays_ports_are_on_loopback_or_want_its_token():
    listeners = [c.laddr for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    exposed = [port for host, port in listeners if ipaddress.ip_address(host).is_unspecified]
    assert len(exposed) <= 2 < len(listeners)  # Ray Serve gives each replica one, and no way to bind it
    for port in exposed:
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"", timeout=30)
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def leaving_frees_the_queue(client):
    """A replica's queue holds four of these, so a fifth is taken only if the others were cancelled."""
    for _ in range(6):
        with client.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            assert "choices" in next(response.raise_for_status().iter_lines())
        time.sleep(0.2)
    for _ in range(6):
        try:
            raise AssertionError(client.http.post("/v1/completions", json=ENDLESS, timeout=0.4).text[:200])
        except httpx2.ReadTimeout:
            time.sleep(0.2)


def a_killed_replica_fails_only_its_own_requests(client, before, log):
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(client.http.post, "/v1/completions", json=ENDLESS)
        with client.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            victim, lines = response.headers["x-replica"], response.iter_lines()
            next(lines)
            psutil.Process(int(re.search(rf"Replica {victim} is process (\d+)", log.read_text())[1])).kill()
            try:
                raise AssertionError(f"the stream seemed whole: {list(lines)[-3:]}")
            except httpx2.RemoteProtocolError:
                pass
        assert whole.result().json()["error"]["code"] == "replica_lost"
    for topic, (old_replica, old_text, _) in enumerate(before):
        replica, text, _ = ask(client, topic, 2)
        assert replica != victim
        assert text == old_text, (replica, old_replica)
    known = {replica for replica, _, _ in before}
    wait_until(lambda: client.http.get("/health").headers["x-replica"] not in known, 120)


def stopping_ends_streams_and_leaves_no_process(client, process):
    started = psutil.Process(process.pid).children(recursive=True)
    with client.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        process.terminate()
        assert "shutting_down" in list(lines)[-1]
    assert process.wait(60) == 0
    assert not psutil.wait_procs(started, 30)[1]


def a_bad_model_is_named():
    result = subprocess.run([*PROGRAM, "--model", "missing.gguf", "--replicas", "1"], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"^iron-serve: a replica could not start on .*missing\.gguf", result.stderr, re.M), result.stderr


def main(model):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    a_bad_model_is_named()
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen([*PROGRAM, "--model", model, "--port", "0"], stdout=file, stderr=file)
        try:
            wait_until(lambda: "Serving at" in log.read_text() or process.poll() is not None, 240)
            client = Client(re.search(r"Serving at (\S+)/v1", log.read_text())[1])
            answers = conversations_stay_on_their_replicas(client)
            the_guards_hold(client)
            rays_ports_are_on_loopback_or_want_its_token()
            leaving_frees_the_queue(client)
            assert "A replica failed" not in log.read_text()
            a_killed_replica_fails_only_its_own_requests(client, answers, log)
            stopping_ends_streams_and_leaves_no_process(client, process)
            assert "Tell me about" not in log.read_text()
        finally:
            print(log.read_text())


if __name__ == "__main__":
    main(sys.argv[1])
