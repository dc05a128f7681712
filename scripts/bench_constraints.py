"""Measure what tools and schemas cost: the time to prepare a long agent prompt, and the share of each decode step.

    python -m scripts.bench_constraints MODEL [--requests 200]

MODEL is a Gemma 4, which may have random weights. Every constrained reply that ends is checked against its schema.
"""

import argparse
import time

from iron_serve.engine.sequence import Sequence, Token
from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.support.schemas import constrained_request, example, misfit
from tests.support.scripted import spelt
from tests.support.servers import Client, in_thread

QUOTE, END_OF_CALLS = 52, 50


def time_preparation(server: Client) -> None:
    """The context is short, so each long request is refused once it has been rendered and tokenised."""
    tools = [
        {"function": {"name": f"tool{i}", "description": "Acts.", "parameters": example(i)[0]}} for i in range(100)
    ]
    call = {"id": "c", "function": {"name": "tool0", "arguments": '{"path": "a.txt"}'}}
    turn = [
        {"role": "user", "content": "Please look at the next file. " * 5},
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "A line of the file.\n" * 10},
        {"role": "assistant", "content": "That one is fine. " * 5},
    ]
    for turns in 200, 2000:
        started = time.process_time()
        message = server.chat(messages=turn * turns, tools=tools).json()["error"]["message"]
        print(f"{turns} turns and 100 tools: {1e3 * (time.process_time() - started):.0f} ms. {message}")


def time_decode(server: Client, requests: int) -> None:
    """Choosing a token is the only work that a constraint changes, so that is timed against the whole step."""
    choosing, steps, extend = {False: [], True: []}, [], Sequence.extend

    def timed(sequence: Sequence, result: object) -> Token:
        started = time.thread_time()
        token = extend(sequence, result)
        choosing[sequence.guide is not None].append(time.thread_time() - started)
        steps.append(time.perf_counter())
        return token

    Sequence.extend = timed
    # Left alone, a random model hardly ever ends a string or a number.
    bias = dict.fromkeys([QUOTE, END_OF_CALLS, *spelt('"}],')], 8)
    server.chat(max_tokens=64, ignore_eos=True, logit_bias=bias)
    step = (steps[-1] - steps[0]) / (len(steps) - 1)
    replies = []
    for seed in range(requests):
        body = constrained_request(seed) | {"logit_bias": bias, "max_tokens": 80}
        replies.append((body, server.http.post("/v1/chat/completions", json=body).json()["choices"][0]))
    faults = [misfit(*pair) for pair in replies if pair[1]["finish_reason"] != "length"]
    print(f"{len(faults)} of {requests} replies ended; those that misfit: {list(filter(None, faults))}")
    free, held = (sum(times) / len(times) for times in choosing.values())
    print(f"choosing a token: {1e3 * free:.2f} ms free, {1e3 * held:.2f} ms held, over {len(choosing[True])} tokens")
    print(f"a free step: {1e3 * step:.1f} ms; constraints add {(held - free) / step:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=30)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    service = load_service(Settings(arguments.model, threads=arguments.threads, context=4096, draft="none"))
    with in_thread(lambda: service) as server:
        time_preparation(server)
        time_decode(server, arguments.requests)


if __name__ == "__main__":
    main()
