"""A server on the NPU against one on the CPU, by the log-probabilities that they report.

IRON_SERVE_TEST_NPU_MODEL chooses the model: e2b or e4b, five layers deep, or a q4nx folder with random weights.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from iron_serve.loading import load_service
from iron_serve.operators.npu.sim.device import Simulator
from iron_serve.operators.npu.system import System
from iron_serve.settings import Settings
from iron_serve.weights.formats import read_checkpoint
from tests.npu import models
from tests.support.servers import command, in_thread

LOGIT_SPREAD = 3  # of the random models; a log-probability's error is this times the logits' relative error
TOKENS = np.random.default_rng(2).integers(500, models.VOCABULARY, 4096).tolist()
DEVICES = ["npu-sim", "hybrid-sim", *(pytest.param(device, marks=pytest.mark.npu) for device in ("npu", "hybrid"))]


@pytest.fixture(scope="module")
def model(model_file):
    chosen = os.environ.get("IRON_SERVE_TEST_NPU_MODEL", "e2b")
    return model_file(chosen) if chosen in models.WIDTHS else Path(chosen)


@pytest.fixture(scope="module")
def cpu(model):
    with command("--model", model, "--device", "cpu", "--draft", "none") as client:
        yield client


@pytest.fixture(scope="module", params=DEVICES)
def served(request, model):
    device, simulated = request.param.removesuffix("-sim"), request.param.endswith("-sim")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "hybrid-sim":  # not a device that users have
            patch.setattr("iron_serve.devices.placement.Hardware", Simulator)
            patch.setattr("iron_serve.devices.placement.pass_trial", lambda *_: True)
            patch.setattr(System, "obstacle", lambda self: None)
            patch.setattr(System, "versions", lambda self: [])
            server = in_thread(lambda: load_service(Settings(str(model), device=device)))
        else:
            server = command("--model", model, "--device", request.param)
        with server as client:
            client.http.timeout, layers = 600, len(read_checkpoint(model).model.layers)
            client.bound = LOGIT_SPREAD * models.tolerance(layers, hardware=not simulated)
            yield client


def ask(client, prompt, new_tokens=1):
    """A bias makes both servers go on with the same token. Log-probabilities are from before it."""
    reply = client.complete(prompt, max_tokens=new_tokens, temperature=0, logprobs=20, logit_bias={"700": 100})
    return reply.raise_for_status().json()


def assert_agree(served, ours, theirs):
    steps = [reply["choices"][0]["logprobs"]["top_logprobs"] for reply in (ours, theirs)]
    for got, want in zip(*steps, strict=True):
        differences = [got[token] - want[token] for token in got.keys() & want.keys()]
        error = np.sqrt(np.mean(np.square(differences)))
        print(f"{len(differences)} tokens in common differ by {error:.3f}, of {served.bound:.3f} allowed")
        assert len(differences) >= 10
        assert error < served.bound


@pytest.mark.parametrize("length", [1, 127, 129, 513, 1300])
def test_prompts(length, served, cpu):
    prompt = [2, *TOKENS[length : 2 * length - 1]]
    assert_agree(served, ask(served, prompt), ask(cpu, prompt))


def test_decode_past_a_ring_wrap_and_again_after_a_cache_hit(served, cpu):
    prompt = [2, *TOKENS[3000:3508]]
    first, again, want = (ask(client, prompt, 6) for client in (served, served, cpu))
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 500 for reply in (first, again)] == [False, True]
    assert_agree(served, first, want)
    assert_agree(served, again, want)


def test_two_requests_interleaved(served, cpu):
    prompts = [[2, *TOKENS[3600:3640]], [2, *TOKENS[3700:3705]]]
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda prompt: ask(served, prompt, 8), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_agree(served, reply, ask(cpu, prompt, 8))


def test_a_seed_gives_the_same_text_whoever_draws(served):
    asked = {"max_tokens": 6, "temperature": 2, "top_k": 40, "top_p": 1, "seed": 5, "ignore_eos": True}
    on_device, on_host = (served.complete([2, 600], **asked | more).json() for more in ({}, {"logprobs": 1}))
    assert on_device["choices"][0]["text"] == on_host["choices"][0]["text"]
