from itertools import islice

import numpy as np
import pytest

from iron_serve.engine.assistant import Assistant, AssistantGuesser
from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span
from iron_serve.errors import StartupError
from iron_serve.loading import load_service
from iron_serve.settings import Settings
from iron_serve.weights.assistant import load_assistant
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.engines import generate, sequence_for
from tests.support.logits import relative_error


@pytest.fixture(scope="module")
def drafter_folder(tmp_path_factory):
    tensors = tiny.weights("assistant") | {"masked_embedding.token_ordering": tiny.TOKEN_ORDERING}
    return tiny.write_folder(tmp_path_factory.mktemp("assistant"), "assistant", tiny.ASSISTANT, tensors)


@pytest.fixture
def after_the_prompt(drafter_folder, tiny_folders, device):
    weights = load_weights(tiny_folders["e2b"], 16)
    model, sequence = Model(weights, device, 512, step_rows=300), sequence_for(tiny.tokens(), 200)
    sequence.kv, sequence.computed, sequence.row = model.new_kv(), 299, 0
    model.forward([Span(sequence.kv, 0, sequence.tokens[:-1], 1)])
    return Assistant(load_assistant(drafter_folder, weights, 16), device, 512, model.final_states), sequence


def test_guesses_match_transformers(after_the_prompt):
    (assistant, sequence), golden = after_the_prompt, tiny.golden_logits("assistant")
    steps = islice(assistant.steps(sequence.kv, 299, sequence.tokens[-1], assistant.final_states(1)[0]), 4)
    for (_, logits), want in zip(steps, golden, strict=True):
        assert relative_error(np.sort(logits), np.sort(want[want > want.min()])) < 2e-3
    assert AssistantGuesser(assistant, sequence).guess(4) == golden.argmax(axis=1).tolist()


@pytest.mark.parametrize(("right", "least", "most"), [(True, 0.9, 1), (False, 0, 0.1)])
def test_acceptance_is_measured(after_the_prompt, right, least, most):
    guesser = AssistantGuesser(*after_the_prompt)
    for _ in range(20):
        guesser.chances()
        after_the_prompt[1].tokens.append(guesser.guess(1)[0] ^ (not right))
    assert least < next(guesser.chances()) < most


def test_the_reply_is_the_same_with_the_drafter(drafter_folder, tiny_folders):
    drafted, plain = (
        load_service(Settings(str(tiny_folders["e2b"]), draft=d)).engine for d in (str(drafter_folder), "none")
    )
    prompts = [tiny.tokens()[:120], [5]]
    assert generate(drafted, prompts, 40) == generate(plain, prompts, 40)
    assert drafted.drafter.drafted > 0


def test_a_drafter_for_another_model_is_refused(drafter_folder, tiny_folders):
    weights = load_weights(tiny_folders["e4b"], 8)
    with pytest.raises(StartupError, match="another size"):
        load_assistant(drafter_folder, weights, 8)
    with pytest.raises(StartupError, match="-assistant model"):
        load_assistant(tiny_folders["e2b"], weights, 8)
