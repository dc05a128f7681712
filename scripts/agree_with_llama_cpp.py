"""Compare next-token log-probabilities with llama.cpp's. Start both servers on the same GGUF file first.

python scripts/agree_with_llama_cpp.py http://127.0.0.1:8000 http://127.0.0.1:8080
"""

import argparse
import random
import statistics
from typing import Any

import httpx2

LENGTHS = (2, 30, 127, 129, 511, 514, 700, 1300)


def post(url: str, **body: Any) -> Any:
    return httpx2.post(url, json=body, timeout=900).raise_for_status().json()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ours")
    parser.add_argument("peer")
    arguments, rng, means = parser.parse_args(), random.Random(0), []
    for length in LENGTHS:
        prompt = [2, *(rng.randrange(1000, 200_000) for _ in range(length - 1))]
        reply = post(f"{arguments.ours}/v1/completions", prompt=prompt, max_tokens=1, logprobs=20)
        ours = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        reply = post(f"{arguments.peer}/completion", prompt=prompt, n_predict=1, n_probs=2000, temperature=0)
        top = reply["completion_probabilities"][0]["top_logprobs"]
        peer = {entry["token"]: entry["logprob"] for entry in reversed(top)}
        # A token that the peer does not list is at least as far off as the peer's last.
        gaps = [abs(logprob - peer.get(token, top[-1]["logprob"])) for token, logprob in ours.items()]
        means.append(statistics.mean(gaps))
        print(f"{length:5} tokens: our top 20 differ by {means[-1]:.3f} on average, {max(gaps):.3f} at most")
    print(f"mean {statistics.mean(means):.3f}")


if __name__ == "__main__":
    main()
