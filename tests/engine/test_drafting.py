import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iron_serve.engine.drafting import Drafter, by_lookup
from iron_serve.engine.engine import Engine
from iron_serve.engine.lookup import Lookup
from iron_serve.engine.model import Model
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.engines import generate, sequence_for


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.lists(st.integers(0, 2), max_size=30))
def test_lookup_continues_the_latest_longest_match(prompt, reply):
    tokens = list(prompt)
    lookup = Lookup(tokens, 99)
    tokens += reply
    guess = lookup.guess(len(list(lookup.chances())))
    ends = [(n, at) for at in range(1, len(tokens)) for n in range(1, at + 1) if tokens[at - n : at] == tokens[-n:]]
    assert guess == (tokens[max(ends)[1] :] if ends else [])


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 0.7, "top_k": 40}, {"frequency_penalty": 0.05, "temperature": 0.3}]
)
def test_a_trained_models_reply_is_the_same_with_drafts(sampling, smollm2, device):
    with np.load(tiny.GOLDEN / "smollm2.npz") as golden:
        ids = golden["ids"].tolist()
    weights, drafter = load_weights(smollm2, 8), Drafter(by_lookup)
    prompts = [ids[150:260] * 2 + ids[150:160], ids[:60]]
    drafted, plain = (
        generate(Engine(Model(weights, device, 512), 10**6, drafter=d), prompts, 40, stop_ids=[2], **sampling)
        for d in (drafter, None)
    )
    assert drafted == plain
    assert drafter.accepted > 10


class Oracle:
    """Knows the reply, and gets every fifth token wrong."""

    def __init__(self, sequence, reply):
        self.sequence, self.tokens = sequence, [*sequence.tokens[: sequence.prompt_length], *reply]

    def chances(self):
        return iter([1.0] * 99)

    def guess(self, count):
        start = len(self.sequence.tokens)
        return [token ^ (i % 5 == 0) for i, token in enumerate(self.tokens[start : start + count], start)]


def test_rejected_drafts_leave_no_trace_across_pages_and_the_window(tiny_folders, device):
    weights, prompts = load_weights(tiny_folders["e2b"], 8), [tiny.tokens()[:100]]
    [plain] = generate(Engine(Model(weights, device, 300), 10**6), prompts, 200)
    drafter = Drafter(lambda sequence: Oracle(sequence, [token.id for token in plain]))
    assert generate(Engine(Model(weights, device, 300), 10**6, drafter=drafter), prompts, 200) == [plain]
    assert 150 < drafter.accepted < drafter.drafted


def draft_lengths(tokens, streams=1, row_cost=None):
    drafter, sequences = Drafter(by_lookup), [sequence_for(tokens[:50], 10**4) for _ in range(streams)]
    for step in range(60 if row_cost else 0):
        drafter.record(streams, step % 2 * 3, 0, 1 + step % 2 * 3 * row_cost / streams)
    lengths = []
    for token in tokens[50:]:
        lengths.append(len(drafter.draft(sequences, 16 - streams)[sequences[0]]))
        for sequence in sequences:
            sequence.tokens.append(token)
    return np.mean(lengths[-200:])


def test_draft_length_follows_acceptance_cost_and_load():
    noise, echo = np.random.default_rng(0).integers(0, 20, 600).tolist(), list(range(37)) * 16
    assert draft_lengths(noise) < 0.1
    assert draft_lengths(echo) > 8
    assert draft_lengths(echo, streams=8) == 1
    mostly = [99 + i if i % 7 == 0 else token for i, token in enumerate(echo)]
    assert draft_lengths(mostly, row_cost=0.05) > 2 * draft_lengths(mostly, row_cost=0.6)
