import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iron_serve.engine.drafting import Drafter, by_lookup
from iron_serve.engine.engine import Engine
from iron_serve.engine.model import Model
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.engine.sequence import Media
from iron_serve.engine.stepper import Stepper
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.engines import HashModel, reports_of, sequence_for

PAGE_PAIR = 2 * HashModel.page_bytes


def words(seed, count, vocabulary=4):
    return np.random.default_rng(seed).integers(0, vocabulary, count).tolist()


class Chat:
    """Steps by hand, so that a test can stop a request at an exact point."""

    def __init__(self, budget=10**9, kv_tokens=10**6, drafter=None):
        self.model, self.cache = HashModel(), PrefixCache(budget) if budget else None
        self.stepper = Stepper(self.model, kv_tokens, self.cache, drafter)

    def run(self, *sequences, steps=10**6):
        while steps and not all(sequence.ended for sequence in sequences):
            self.stepper.step(list(sequences))
            steps -= 1
        for sequence in sequences:
            self.stepper.release(sequence)
        return sequences[0]

    def cached(self, prompt):
        return self.run(sequence_for(prompt, 1)).cached


REQUESTS = st.tuples(st.integers(0, 99), st.floats(0, 1), st.integers(1, 300), st.integers(1, 40))


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.lists(REQUESTS, min_size=1, max_size=3), st.sampled_from([1, 3, 10**6, 10**6])),
        min_size=2,
        max_size=8,
    ),
    st.sampled_from([1, 3, 8, 1000]),
    st.booleans(),
)
def test_any_history_gives_the_replies_of_a_cache_free_run(rounds, pages, crowded):
    chat, histories = Chat(pages * PAGE_PAIR, drafter=Drafter(by_lookup)), [words(0, 500)]
    if crowded:
        chat.stepper._scheduler = type(chat.stepper._scheduler)(100, 2, 3000)
    for requests, steps in rounds:
        prompts = [
            ((old := histories[seed % len(histories)])[: round(len(old) * min(1, 2 * kept))] + words(seed, new), count)
            for seed, kept, new, count in requests
        ]
        sequences = [sequence_for(*prompt) for prompt in prompts]
        chat.run(*sequences, steps=steps)
        for sequence, prompt in zip(sequences, prompts, strict=True):
            histories.append(sequence.tokens)
            if sequence.ended:
                assert reports_of(sequence) == reports_of(Chat(0).run(sequence_for(*prompt)))
        held = [page for _, _, node, _ in chat.cache._survey() for page in node.pages if page is not None]
        assert sum(page.nbytes for page in held) == chat.cache.size <= chat.cache.budget


def test_three_interleaved_agents_recompute_only_what_changed(tiny_folders, device):
    """Each turn keeps the reply or drops its start, as a template drops a thought, then adds a tool's result."""
    weights, system = load_weights(tiny_folders["e2b"], 8), words(0, 4000, 500)
    cached, plain = (Engine(Model(weights, device, 8192), 10**6, cache=cache) for cache in (PrefixCache(2**30), None))
    histories, seen = [list(system) for _ in range(3)], [[]]
    for turn in range(20):
        for agent, history in enumerate(histories):
            history += words([turn, agent], 20 + 7 * turn, 500)
            ours, theirs = sequence_for(history, 16), sequence_for(history, 16)
            cached.submit([ours])
            reply = reports_of(ours)
            plain.submit([theirs])
            assert reply == reports_of(theirs)
            unchanged = max(
                next((i for i, pair in enumerate(zip(old, history, strict=False)) if len(set(pair)) > 1), len(old))
                for old in seen
            )
            assert unchanged - 1 <= ours.cached <= unchanged
            seen.append(ours.tokens)
            history += ours.tokens[len(history) + 9 * (turn % 2) :]
    cached.close()
    plain.close()


def test_retries_titles_and_edits():
    chat, prompt = Chat(), words(1, 2000)
    assert [chat.cached(tokens) for tokens in (prompt, prompt, [9] * 30, [*prompt, 1, 2])] == [0, 1999, 0, 2000]
    assert chat.cached([*prompt[:700], 9, *prompt[701:]]) == 700


def test_a_cancelled_prefill_is_kept():
    chat, prompt = Chat(), words(1, 2000)
    chat.run(sequence_for(prompt), steps=7)
    assert chat.cached(prompt) == 700


def test_choices_and_simultaneous_chats_share_one_prefill():
    chat, prompt = Chat(), words(1, 1000)
    chat.run(*(sequence_for(prompt, 1, choice) for choice in range(4)), sequence_for([*prompt[:900], 9], 1))
    assert chat.model.rows == 1000 + 3 + 1


def test_spare_sliding_pages_go_first():
    chat, first, second = Chat(22 * PAGE_PAIR), [8, *words(1, 2000)], [9, *words(2, 2000)]
    assert [chat.cached(prompt) for prompt in (first, second, first, second)] == [0, 0, 2000, 2000]
    assert chat.cached([*first[:700], 7]) == 0  # its window is gone: matching tokens are not enough


def test_the_least_recently_used_goes_next():
    chat, (a, b, c) = Chat(2 * PAGE_PAIR), ([start] * 100 for start in (7, 8, 9))
    assert [chat.cached(prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 99, 0, 99, 0]


@pytest.mark.parametrize(("content", "encodings"), [(-7, 1), (-8, 2)])
def test_media_is_encoded_again_only_if_it_differs(content, encodings):
    chat, calls = Chat(), []

    def encode():
        calls.append((yield))
        return np.zeros((40, 8))

    for prompt in [1, *[-7] * 40, 2], [1, *[content] * 40, 2, 3]:
        chat.run(sequence_for(prompt, media=(Media(1, 40, encode),)))
    assert len(calls) == encodings


def test_a_hit_on_a_real_model_at_every_kind_of_edge(tiny_folders, device):
    weights, tokens = load_weights(tiny_folders["e4b"], 8), tiny.tokens()
    cached, plain = (Engine(Model(weights, device, 512), 10**6, cache=cache) for cache in (PrefixCache(2**30), None))
    for length in 300, 1, 127, 128, 129, 135, 136, 137, 263, 264, 265:
        ours, theirs = (sequence_for([*tokens[:length], 499, length]) for _ in range(2))
        cached.submit([ours])
        plain.submit([theirs])
        assert (reports_of(ours), ours.cached) == (reports_of(theirs), length % 300)
    cached.close()
    plain.close()
