"""Checks of an NPU, so that a wrong driver or toolchain gives an error, not garbage."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from ml_dtypes import bfloat16
from tqdm import tqdm

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.devices.answer_check import QUESTION, logits_of
from iron_serve.engine.npu.pages import read_pages
from iron_serve.engine.npu.runners import HybridModel, NpuModel
from iron_serve.engine.runner import Runner, Span
from iron_serve.engine.sampling import Draw, sample
from iron_serve.kernels.attention import PAGE
from iron_serve.operators.npu import packing
from iron_serve.operators.npu.catalogue import MOST_TOP_K, DeviceError, Sample
from iron_serve.operators.npu.golden.cases import DECODE_CASES, PREFILL_CASES, Arrays, Case, Errors
from iron_serve.operators.npu.interface import Npu
from iron_serve.weights.npu_geometry import GEOMETRIES, Geometry
from iron_serve.weights.packed import Weights

log = logging.getLogger(__name__)

PROMPT_TOKENS = 40  # DecodeLayer's instructions change at every 16th position

# The hardware rounds each layer 3-7% away from exact arithmetic, so two right ways of running a prompt may end far
# apart. A wrong layout leaves them with nothing in common.
LEAST_CORRELATION = 0.5


def check_operators(npu: Npu, geometry: Geometry, vocabulary: int, decodes: bool = True) -> int:
    """Run the golden cases that bear on one model, and return how many there were."""
    cases = PREFILL_CASES | DECODE_CASES | _sample_cases(vocabulary) if decodes else PREFILL_CASES
    others = tuple(other.name.lower() for other in GEOMETRIES.values() if other != geometry)
    names = [name for name in cases if not name.startswith(others)]
    for name in tqdm(names, "Checking NPU operators", unit=" cases", delay=0.5):
        for what, error, bound in cases[name]().run(npu):
            if not error <= bound:
                raise DeviceError(
                    f"{npu.name} failed the case {name}: the error in {what} is {error:.3g}, over {bound:.3g}"
                )
    return len(names)


def _sample_cases(vocabulary: int) -> dict[str, Callable[[], Case]]:
    draws = [Draw(0, 1, 0), Draw(1.0, 64, 2**52), Draw(0.7, MOST_TOP_K, 2**53 - 2**40)]
    return {f"sample_top_{draw.top_k}": partial(_sample_case, vocabulary, draw) for draw in draws}


def _sample_case(vocabulary: int, draw: Draw) -> Case:
    logits = np.random.default_rng(0).normal(0, 4, vocabulary).astype(bfloat16)

    def errors(after: Arrays, hardware: bool) -> Errors:
        yield "the token", float(after["token"].view(np.int32)[0] != sample(logits.astype(np.float32), draw)), 0

    row = packing.draw_row(draw.temperature, draw.top_k, draw.uniform)
    return Case(Sample(vocabulary), {"logits": logits, "draws": row}, errors)


def check_prompt(npu: Npu, model: NpuModel | HybridModel, weights: Weights) -> Callable[[], bool]:
    """Run a prompt as one chunk and by the decode path, which share no operator. Return a test of runlists."""
    question = Tokenizer(weights.tokenizer, weights.text.controls).encode(QUESTION)
    tokens = np.resize(question, PROMPT_TOKENS).tolist()

    def run(least_chunk: int, runlists: bool) -> dict[str, np.ndarray]:
        usual, model.least_chunk, npu.uses_runlists = model.least_chunk, least_chunk, runlists
        try:
            return dict(_outcome(model, weights, tokens))
        finally:
            model.least_chunk = usual

    chunked, stepped = run(1, runlists=False), run(PROMPT_TOKENS, runlists=False)
    for what, values in chunked.items():
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(values.ravel(), stepped[what].ravel())[0, 1]
        if not correlation >= LEAST_CORRELATION:
            raise DeviceError(f"the NPU's prefill and decode disagree on {what}: they correlate by {correlation:.2f}")

    def runlists_agree() -> bool:
        try:
            listed = run(PROMPT_TOKENS, runlists=True)
        except DeviceError as error:
            log.warning("Runlists do not work here: %s", error)
            return False
        return all(np.array_equal(values, stepped[what]) for what, values in listed.items())

    return runlists_agree


def _outcome(model: Runner, weights: Weights, tokens: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    span, config = Span(model.new_kv(), 0, tokens, 1), weights.config
    logits = logits_of(model, span).copy()
    for kind, (attention, pages) in enumerate(zip(config.attentions, span.kv, strict=True)):
        owners = config.kv_owners(kind)
        cache = np.zeros((len(owners), 2, PAGE, attention.kv_heads, attention.head_size), bfloat16)
        read_pages(pages, slice(None), 0, len(tokens), cache)
        for layer, (keys, values) in zip(owners, cache[:, :, : len(tokens)].astype(np.float32), strict=True):
            yield from ((f"layer {layer}'s keys", keys), (f"layer {layer}'s values", values))
    yield "the logits", logits
