"""Measure what lookup drafts gain and cost on a trained model. Random weights repeat themselves, so prove nothing.

python scripts/bench_drafts.py [MODEL]
"""

import asyncio
import inspect
import statistics
import sys
import textwrap
import time
from pathlib import Path

from iron_serve.chat.conversation import Conversation, Message, Options
from iron_serve.chat.service import Service
from iron_serve.loading import load_service
from iron_serve.settings import Settings

PASSAGE = (Path(__file__).parent.parent / "tests/golden/passage.txt").read_text(encoding="utf-8").split("\n")[3]
CODE = inspect.getsource(textwrap.TextWrapper._handle_long_word)  # type: ignore[attr-defined]
TASKS = {
    "quote prose": (f"Repeat this text word for word:\n\n{PASSAGE}", 0),
    "edit prose": (
        f"Fix the spelling in this text:\n\n{PASSAGE.replace('wheel', 'weel').replace('the fr', 'teh fr')}",
        0,
    ),
    "edit code": (f"Rewrite this function with cur_len renamed to used:\n\n```python\n{CODE}```", 0),
    "explain": ("Explain how vaccines work.", 0.7),
    "invent": ("Write a story about a fox.", 1.0),
}
ROUNDS, MOST_TOKENS = 15, 256


async def decode(service: Service, prompt: str, temperature: float, seed: int) -> tuple[str, float]:
    options = Options({"temperature": temperature, "top_k": 64, "seed": seed}, max_tokens=MOST_TOKENS)
    generation = await service.generate([Conversation([Message("user", prompt)])], options)
    [reply] = await generation.whole()
    return reply.text, (generation.completion_tokens - 1) / (time.perf_counter() - generation.first_token_at)


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    services = [load_service(Settings(model, device="cpu", draft=draft)) for draft in ("lookup", "none")]
    for name, task in TASKS.items():
        rounds = [[await decode(service, *task, seed) for service in services] for seed in range(ROUNDS)]
        assert all(drafted == plain for (drafted, _), (plain, _) in rounds)
        rates = [statistics.median(pair[side][1] for pair in rounds) for side in (0, 1)]
        gain = statistics.median(drafted / plain for (_, drafted), (_, plain) in rounds)
        print(f"{name:12}{rates[0]:6.0f} tok/s with drafts,{rates[1]:6.0f} without: {gain:.2f}x")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
