"""Ask a model one question before it is first served, so that a misread file gives an error, not garbage."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.runner import Runner, Span
from iron_serve.errors import StartupError
from iron_serve.home import cached_folder, fingerprint
from iron_serve.weights.packed import Weights

QUESTION = "<bos><|turn>user\nWhat is the capital of France? Answer in one word.<turn|>\n<|turn>model\n"
ANSWER, ANSWER_TOKENS = b"paris", 16
LEAST_CONTEXT = 128  # what this and the NPU's self-check take


def check_answer(model: Runner, weights: Weights, device: str, versions: list[object]) -> None:
    """Random weights pass every numerical check. Only a trained model, rightly read, knows the capital of France."""

    def ask(_: Path) -> None:
        tokenizer = Tokenizer(weights.tokenizer, weights.text.controls)
        reply = b"".join(map(tokenizer.spelling, _greedy(model, tokenizer.encode(QUESTION), weights.text.stop_ids)))
        if ANSWER not in reply.lower():
            raise StartupError(
                f"on {device}, the model says that the capital of France is {reply.decode(errors='replace')[:80]!r}, "
                "so it is not served. Its files may be damaged or in a newer format: try another with --model"
            )

    cached_folder(f"checks/answer-{fingerprint(weights.stamp, device)}", fingerprint(versions), ask)


def _greedy(model: Runner, tokens: list[int], stop_ids: frozenset[int]) -> Iterator[int]:
    span = Span(model.new_kv(), 0, tokens, 1)
    for position in range(len(tokens), len(tokens) + ANSWER_TOKENS):
        token = int(logits_of(model, span).argmax())
        if token in stop_ids:
            return
        yield token
        span = Span(span.kv, position, [token], 1)


def logits_of(model: Runner, span: Span) -> np.ndarray:
    [logits] = model.forward([span])
    return np.asarray(logits)
