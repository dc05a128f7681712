"""Bounded mixed traffic against a server on loopback. `python -m tests.support.soak MODEL` runs the full soak."""

import json
import random
import statistics
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil

from tests.support.servers import command, wait_until
from tests.support.traffic import PROTOCOLS, body_for, text_of

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def distinct_requests(rng, count):
    """Chats that share prefixes, so that the cache is hit, missed and overfilled."""
    openings = ["".join(rng.choices("abcdefg hij", k=rng.randrange(300))) for _ in range(12)]
    for index in range(count):
        protocol, stream = rng.choice(list(PROTOCOLS)), rng.random() < 0.6
        messages = [{"role": "user", "content": f"{rng.choice(openings)} {index}"}]
        body = body_for(protocol, messages, rng.randint(1, 24), stream, schema=SCHEMA if index % 5 == 0 else None)
        if protocol == "chat":
            body |= {"temperature": 1, "seed": index}
        yield protocol, stream, body


def malformed(rng, body):
    text = json.dumps(body)
    wrong = [{"messages": 7, "input": 7}, {"stream": [1]}, {"model": "other"}, {"tools": [7]}]
    return rng.choice([text[: rng.randrange(len(text))], "[" * 500 + "]" * 500, *(json.dumps(body | w) for w in wrong)])


def soak(client, requests, clients=32):
    """Return how many requests ended in each way, and the server's memory through the run."""
    cases, process = (
        list(distinct_requests(random.Random(0), max(40, requests // 20))),
        psutil.Process(client.process.pid),
    )
    alone = [text_of(p, client.http.post(PROTOCOLS[p], json=body), stream) for p, stream, body in cases]
    threading.Thread(target=client.process.stderr.read, daemon=True).start()  # or its log would fill the pipe
    local, memory = threading.local(), []

    def send(number):
        rng = random.Random(number)
        local.http = getattr(local, "http", None) or httpx2.Client(
            base_url=client.url, timeout=120, trust_env=False, verify=False
        )
        (protocol, stream, body), want = rng.choice(list(zip(cases, alone, strict=True)))
        memory.append(process.memory_info().rss)
        if number % 10 == 0:
            status = local.http.post(PROTOCOLS[protocol], content=malformed(rng, body)).status_code
            return "refused" if status in (400, 404) else f"malformed gave {status}"
        if number % 10 < 3:
            endless = body_for(protocol, [{"role": "user", "content": "x" * rng.randrange(1, 500)}], 400, stream)
            try:
                with local.http.stream("POST", PROTOCOLS[protocol], json=endless, timeout=rng.uniform(0.05, 0.3)) as r:
                    next(r.iter_bytes())
                return "cancelled" if r.is_success else f"cancelled gave {r.status_code}"
            except httpx2.TimeoutException:
                return "cancelled"
        response = local.http.post(PROTOCOLS[protocol], json=body)
        if not response.is_success:
            return f"gave {response.status_code}"
        return "same" if text_of(protocol, response, stream) == want else "different"

    with ThreadPoolExecutor(clients) as pool:
        outcomes = Counter(pool.map(send, range(requests)))
    wait_until(lambda: "iron_serve_sequences 0.0" in client.http.get("/metrics").text)
    return outcomes, memory


if __name__ == "__main__":
    with command("--model", sys.argv[1], "--cache-size", "16M") as server:
        outcomes, memory = soak(server, 5000)
    print(dict(outcomes))
    print("MiB in each fifth:", [round(statistics.median(memory[i : i + 1000]) / 2**20) for i in range(0, 5000, 1000)])
    sys.exit(set(outcomes) != {"same", "cancelled", "refused"})
