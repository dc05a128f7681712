import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from iron_serve.engine.sampling import Draw, Sampler, Sampling, largest, logprobs, sample
from iron_serve.operators.npu.catalogue import Sample
from iron_serve.operators.npu.packing import draw_row
from iron_serve.operators.npu.sim.arithmetic import compute
from tests.support.logits import log_softmax

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.float32(np.log(PROBABILITIES))


def draws(count, logits=LOGITS, prompt=(), choice=0, **settings):
    sampler = Sampler(Sampling(**{"seed": 1} | settings), choice, prompt)
    tokens = []
    for _ in range(count):
        tokens.append(sampler.choose(logits))
        sampler.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"logit_bias": {1: -100, 0: float(np.log(4))}}, [0.2, 0, 0.1, 0.25, 0.2]),
    ],
)
def test_distributions(settings, weights):
    want, got = np.divide(weights, np.sum(weights)), np.bincount(draws(4000, **settings), minlength=5) / 4000
    np.testing.assert_allclose(got, want, atol=0.025)
    np.testing.assert_array_equal(got > 0, want > 0)


def test_penalties():
    logits = np.float32([3.0, 2.4, 0.7])
    assert draws(4, logits, [0], temperature=0, presence_penalty=1) == [0, 1, 0, 0]
    assert draws(6, logits, [0], temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 2]
    assert draws(3, logits, [0], temperature=0, repetition_penalty=2) == [1, 0, 0]
    assert draws(2, -logits, [2], temperature=0, repetition_penalty=4) == [1, 2]
    np.testing.assert_array_equal(logits, np.float32([3.0, 2.4, 0.7]))


def test_a_draw_depends_on_seed_choice_and_position_alone():
    assert draws(30)[10:] == draws(20, prompt=[4] * 10)
    assert len({tuple(draws(30)), tuple(draws(30, seed=2)), tuple(draws(30, choice=1))}) == 3


@given(
    st.integers(1, 50_000),
    st.integers(1, 64) | st.integers(1, 1500),
    st.sampled_from([2, 50, 10**6]),
    st.integers(0, 99),
)
def test_largest_keeps_ties_in_index_order(size, count, levels, seed):
    values = np.float32(np.random.default_rng(seed).integers(0, levels, size))
    count = min(count, size)
    assert largest(values, count).tolist() == np.flatnonzero(values >= np.sort(values)[-count]).tolist()


def on_the_npu(logits, draw):
    row, token = draw_row(draw.temperature, draw.top_k, draw.uniform).view(np.uint8), np.zeros(4, np.uint8)
    compute(Sample(len(logits)), logits.astype(bfloat16).view(np.uint8), row, token.copy(), token)
    return token.view(np.int32)[0]


@given(st.sampled_from([0, 0.01, 0.7, 2]), st.integers(1, 128), st.sampled_from([0, 0.5, 0.99]), st.integers(0, 999))
def test_the_host_draws_as_the_sample_operator_does(temperature, top_k, masked, seed):
    rng = np.random.default_rng(seed)
    logits = np.float32(rng.normal(20, 2, 2048).astype(bfloat16))  # steps of 0.125, so with many ties
    logits[1:][rng.random(2047) < masked] = -np.inf
    sampler = Sampler(Sampling(temperature, top_k, seed=seed), 0, [])
    assert sampler.choose(logits) == on_the_npu(logits, sampler.draw())


@pytest.mark.parametrize(
    ("logits", "uniform", "token"),
    [
        ([0, 0, 0], 2**53 // 3, 0),
        ([0, 0, 0], 2**53 // 3 + 1, 1),
        ([0, -50, 0], 2**52, 1),  # a weight that float64 cannot add to 1
        ([-np.inf, 0, -np.inf], 0, 1),
        ([-np.inf, 0, -np.inf], 2**53 - 1, 1),
        ([0, 0, 0], 2**54 // 3, 1),
    ],
)
def test_a_draw_at_a_boundary_is_exact(logits, uniform, token):
    draw = Draw(1.0, 3, uniform)
    assert sample(np.float32(logits), draw) == on_the_npu(np.float32(logits), draw) == token


def test_masked_tokens_are_never_candidates():
    logits = np.full(5000, -np.inf, np.float32)
    logits[[3, 4000]] = 0, 1
    assert largest(logits, 64).tolist() == [3, 4000]


def test_logprobs():
    logits = np.float32(np.random.default_rng(0).normal(0, 8, 5000))
    want, got = log_softmax(logits), logprobs(logits, 7, 20)
    assert [token for token, _ in got.top] == np.argsort(-want)[:20].tolist()
    np.testing.assert_allclose([got.chosen, *dict(got.top).values()], want[[7, *dict(got.top)]], atol=1e-5)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 2}, {"top_k": 64, "logit_bias": {9: 1}}])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 777, 4999])
def test_a_logit_that_is_not_finite_is_an_error_and_not_a_token(settings, bad, place):
    logits = np.float32(np.random.default_rng(0).normal(0, 8, 5000))
    logits[place] = bad
    with pytest.raises(FloatingPointError):
        draws(1, logits, **settings)
