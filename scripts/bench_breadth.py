"""Time each feature through each protocol, and show how much of it is spent outside the model.

    python -m scripts.bench_breadth MODEL [--long TOKENS]

The client is curl, so that it does not compete for this process's GIL.
"""

import argparse
import json
import os
import random
import subprocess
import threading
import time
from itertools import pairwise
from typing import Any

from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.support.servers import in_thread
from tests.support.traffic import PROTOCOLS, body_for

REPLY = 48
WORDS = ("time", "year", "people", "way", "day", "thing", "life", "world", "school", "state", "family", "group")
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 2000}}, "required": ["story"]}
RNG = random.Random(0)


def words(count: int) -> str:
    return " ".join(RNG.choices(WORDS, k=count))


def turns(count: int) -> list[dict[str, str]]:
    return [{"role": "assistant" if i % 2 else "user", "content": words(8)} for i in range(2 * count - 1)]


def tool(index: int) -> dict[str, Any]:
    properties = {"path": {"type": "string"}, "depth": {"type": "integer"}, "mode": {"enum": ["fast", "slow"]}}
    return {
        "name": f"tool_{index}",
        "description": words(8),
        "parameters": {"type": "object", "properties": properties},
    }


class Breadth:
    def __init__(self, client: Any, model: Any) -> None:
        self.client, self.in_model, forward = client, 0.0, model.forward

        def timed(spans: Any) -> Any:
            started = time.perf_counter()
            try:
                return forward(spans)
            finally:
                self.in_model += time.perf_counter() - started

        model.forward = timed

    def time(self, name: str, protocol: str, messages: Any, extra: Any = None, **options: Any) -> None:
        body = body_for(protocol, messages, REPLY, temperature=1, **options) | (extra or {})
        self.in_model, url = 0.0, self.client.url + PROTOCOLS[protocol]
        curl = ["curl", "-sf", "-o", os.devnull, "-w", "%{time_total}", "--data-binary", "@-", url]
        taken = float(subprocess.check_output(curl, input=json.dumps(body), text=True))
        print(f"{name:36}{protocol:10}{taken:7.2f} s{1 - self.in_model / taken:7.1%} outside the model", flush=True)

    def features(self) -> None:
        tools, history = [tool(index) for index in range(100)], turns(200)
        self.time("first schema since the start", "chat", turns(1), schema=SCHEMA)
        self.time("100 tools, uncached", "chat", turns(1), tools=tools)
        self.time("200 turns, uncached", "chat", history)
        self.time("20 logprobs", "chat", turns(1), {"logprobs": True, "top_logprobs": 20})
        self.time("20 logprobs", "ollama", turns(1), {"logprobs": True, "top_logprobs": 20})
        self.time("n = 8", "chat", turns(1), {"n": 8})
        for protocol in PROTOCOLS:
            self.time("one short turn", protocol, turns(1))
            self.time("a JSON schema", protocol, turns(1), schema=SCHEMA)
            self.time("100 tools, cached", protocol, turns(1), tools=tools)
            self.time("200 turns, cached", protocol, history[:-1] + turns(1))

    def long_prompt(self, tokens: int) -> None:
        prompt, arrivals, done = [{"role": "user", "content": words(tokens)}], [], threading.Event()

        def listen() -> None:
            body = {"prompt": "Once", "stream": True, "ignore_eos": True, "logprobs": 0}
            with self.client.http.stream("POST", "/v1/completions", json=body) as response:
                for _ in filter(None, response.iter_lines()):
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        return

        (listener := threading.Thread(target=listen)).start()
        self.time(f"{tokens} tokens, beside a stream", "chat", prompt)
        done.set()
        listener.join()
        print(f"    that stream's longest wait was {max(b - a for a, b in pairwise(arrivals)):.2f} s")
        for protocol in PROTOCOLS:
            self.time(f"{tokens} tokens, cached", protocol, prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--long", type=int, default=32000)
    arguments = parser.parse_args()
    service = load_service(Settings(arguments.model, device="cpu"))
    with in_thread(lambda: service) as client:
        breadth = Breadth(client, service.engine.model)
        breadth.features()
        if arguments.long:
            breadth.long_prompt(arguments.long)


if __name__ == "__main__":
    main()
