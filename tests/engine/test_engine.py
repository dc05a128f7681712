import numpy as np
import pytest

from iron_serve.engine.engine import Engine
from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span
from iron_serve.engine.scheduler import Scheduler
from iron_serve.engine.sequence import Media
from iron_serve.operators.cpu import Device
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.engines import HashModel, generate, reports_of, sequence_for
from tests.support.scripted import ScriptedModel


@pytest.mark.parametrize(("name", "bits"), [("e2b", 4), ("e4b", 8), ("e2b", 16), ("llama", 8)])
def test_a_reply_is_the_same_bits_whatever_else_happens(name, bits, tiny_folders, isa):
    weights, tokens = load_weights(tiny_folders[name], bits), tiny.tokens()
    prompts = [
        tokens[start:stop]
        for start, stop in [(0, 250), (1, 2), (5, 300), (9, 40), (3, 130), (7, 9), (2, 200), (8, 128)]
    ]

    def engine(threads, step_rows, kv_tokens=10**6):
        return Engine(Model(weights, Device(isa, threads), 320, step_rows), kv_tokens)

    alone = [generate(engine(1, 240), [prompt])[0] for prompt in prompts]
    assert len({tuple(token.id for token in reply) for reply in alone}) == 8
    for threads, step_rows in (2, 240), (1, 1), (3, 7), (2, 33), (5, 128):
        assert generate(engine(threads, step_rows), prompts) == alone
    assert generate(engine(2, 64, kv_tokens=320), prompts[::-1]) == alone[::-1]  # crowded out, and computed again


def test_streams_go_on_during_a_long_prompt():
    model = ScriptedModel()
    generate(Engine(model, 10**6), [[7] * 200, [8]], count=5)
    assert [[len(span) for span in step] for step in model.steps[:5]] == [[1, 31]] * 5


@pytest.mark.parametrize(("seconds", "rows"), [(0.2, 239), (1.0, 95), (60, 25)])
def test_chunks_shrink_only_while_slow_steps_would_stall_a_stream(seconds, rows):
    scheduler, prompt, stream = Scheduler(240, 16, 10**6), sequence_for([7] * 999), sequence_for([8])
    stream.row = 0
    scheduler.record(240, seconds - 1e-9)
    assert scheduler.plan([prompt]) == [(prompt, 240)]
    assert scheduler.plan([prompt, stream]) == [(stream, 1), (prompt, rows)]


def test_the_cache_stays_within_its_budget():
    model = ScriptedModel(context=100)
    generate(Engine(model, 100), [[7] * 30, [8] * 30, [9] * 30], count=30)
    assert max(len(step) for step in model.steps) == 3
    assert [len(prompt) for prompt in model.prompts if prompt[0] == 7] == [30]
    assert len([prompt for prompt in model.prompts if prompt[0] == 9]) > 1


def test_pages_behind_the_window_are_freed(tiny_folders, device):
    model = Model(load_weights(tiny_folders["e2b"], 8), device, 1024)
    sliding, full = kv = model.new_kv()
    for start in range(0, 1000, 100):
        logits = model.forward([Span(kv, start, [9] * 100, 1)])
    assert np.isfinite(logits).all()
    assert (sorted(sliding.pages), sorted(full.pages)) == ([5, 6, 7], list(range(8)))


def test_media_is_encoded_in_slices_between_other_streams_tokens():
    engine, progress = Engine(HashModel(), 10**6), []
    stream = sequence_for([1], 50)

    def encode():
        for _ in range(5):
            progress.append(len(stream.tokens))
            yield
        return np.zeros((3, 8))

    def broken():
        yield
        raise MemoryError("no room for the tower")

    seeing, blind = (sequence_for([1, -7, -7, -7, 2], media=(Media(1, 3, tower),)) for tower in (encode, broken))
    engine.submit([stream, seeing, blind])
    assert (len(reports_of(seeing)), len(reports_of(stream)), sorted(seeing.soft)) == (12, 50, [1, 2, 3])
    assert progress == [1, 2, 3, 4, 5]
    assert "no room for the tower" in str(reports_of(blind)[0])
    engine.close()
