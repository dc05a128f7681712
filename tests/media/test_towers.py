import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from iron_serve.engine.engine import Engine
from iron_serve.engine.model import Model
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.errors import RequestError
from iron_serve.media import graph, images, vision
from iron_serve.media import towers as limits
from iron_serve.media.attachment import Attachment
from iron_serve.media.files import TowerFiles
from iron_serve.media.prompt import splice
from iron_serve.media.towers import Towers
from iron_serve.operators.cpu import Device
from iron_serve.weights.packed import load_weights
from tests.media.samples import HIDDEN, NAMES, PART, attachment, finish, refusal, soft_tokens
from tests.support.engines import reports_of, sequence_for
from tests.support.tiny_towers import MARKERS, image_file, picture, sound, wav_file

IMAGE, AUDIO = MARKERS["<|image|>"], MARKERS["<|audio|>"]


def item_of(towers, data, detail="low"):
    [[item]] = towers.prepare([Attachment("image", data, PART, detail)])
    return item


def test_encodings_that_take_turns_give_the_same_bits_as_alone(towers, folder, isa, monkeypatch):
    alone = {name: soft_tokens(towers, name) for name in NAMES}
    monkeypatch.setattr(graph, "SLICE_SECONDS", 0)
    monkeypatch.setattr(vision, "BLOCK_ROWS", 200)
    shared = Towers(TowerFiles(folder, HIDDEN), Device(isa, 1), 16)
    running, turns = {name: shared.prepare([attachment(name)])[0][0].encode() for name in NAMES}, 0
    while running:
        turns += 1
        for name in list(running):
            try:
                next(running[name])
            except StopIteration as done:
                np.testing.assert_array_equal(done.value, alone[name])
                assert turns > 8
                del running[name]


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 5000), (5000, 1)])
def test_extreme_shapes_are_encoded(height, width, towers):
    item = item_of(towers, image_file(picture(height, width)))
    soft = finish(item.encode())
    assert soft.shape == (item.count, HIDDEN) and np.isfinite(soft).all()


@pytest.mark.parametrize("samples", [np.zeros(161, np.int16), np.zeros(16000, np.int16), sound(801)], ids=len)
def test_silence_and_the_shortest_sounds_are_encoded(samples, towers):
    [[item]] = towers.prepare([Attachment("audio", wav_file(samples), PART)])
    soft = finish(item.encode())
    assert soft.shape == (item.count, HIDDEN) and np.isfinite(soft).all()


def test_the_pseudo_token_follows_the_content_and_the_budget(towers):
    pixels, changed, flat = picture(336, 480), picture(336, 480), np.zeros((336, 480, 3), np.uint8)
    changed[100, 100, 0] ^= 1
    files = [image_file(x) for x in (pixels, changed, flat, flat.swapaxes(0, 1))]
    tokens = [item_of(towers, data).token for data in files] + [item_of(towers, files[0], "auto").token]
    assert len(set(tokens)) == len(tokens) and all(-(2**63) <= token < 0 for token in tokens)
    assert item_of(towers, image_file(pixels, "BMP")).token == tokens[0]


def test_a_file_sent_again_is_neither_decoded_nor_encoded(towers, monkeypatch):
    first = soft_tokens(towers, "icon")
    monkeypatch.delattr(images, "read_image")
    monkeypatch.delattr(vision.VisionGraph, "encode")
    assert soft_tokens(towers, "icon") is first


def test_only_recent_files_are_remembered(towers, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_TOKENS", 150)
    a, b, c = (image_file(picture(9, 9, seed)) for seed in range(3))
    items = [item_of(towers, data) for data in (a, b, a, c)]
    assert item_of(towers, a) is items[0] and item_of(towers, b) is not items[1]


def test_the_engine_encodes_only_what_the_prefix_cache_lacks(towers, folder, device):
    engine, encoded = Engine(Model(load_weights(folder, 16), device, 512), 4096, cache=PrefixCache(2**30)), []

    def ask(seed, question):
        item = item_of(towers, image_file(picture(30, 40, seed)))
        tokens, [media] = splice([2, IMAGE, *question], [[item]], MARKERS.get)
        watched = replace(media, encode=lambda: encoded.append(seed) or media.encode())
        engine.submit([sequence := sequence_for(tokens, 2, media=(watched,), repetition_penalty=1.1)])
        return reports_of(sequence)[0].logprobs, sequence.cached

    with closing(engine):
        (first, _), (again, reused), (other, shared) = ask(0, [7, 8]), ask(0, [7, 8]), ask(1, [7, 8])
    assert encoded == [0, 1] and (reused, shared) == (2 + 63 + 2, 2)
    assert first == again != other


def test_a_long_recording_fills_one_placeholder_with_its_windows(towers):
    files = towers.prepare([attachment("icon"), Attachment("audio", wav_file(sound(40 * 16000)), PART)])
    tokens, media = splice([2, IMAGE, 7, AUDIO, 8], files, MARKERS.get)
    image, first, second = ([item.token] * item.count for items in files for item in items)
    assert tokens == [2, 501, *image, 502, 7, 504, *first, 505, 504, *second, 505, 8]
    assert [tokens[m.start : m.start + m.count] for m in media] == [image, first, second]
    assert len(first) + len(second) == pytest.approx(40 * 25, abs=1)


@pytest.mark.parametrize("tokens", [[2], [2, AUDIO], [2, IMAGE, IMAGE]])
def test_a_file_is_never_dropped_or_misplaced_in_silence(tokens, towers):
    with pytest.raises(RequestError, match="template has no place"):
        splice(tokens, towers.prepare([attachment("icon")]), MARKERS.get)


def test_a_requests_limits_stop_the_decoding(towers, monkeypatch):
    unreadable = Attachment("image", b"never decoded", PART)
    with refusal("limit of 100"):
        towers.prepare([unreadable] * 101)
    with refusal("past the context of 500 tokens"):
        towers.prepare([attachment("photo"), attachment("photo"), unreadable], 500)
    monkeypatch.setattr(limits, "MOST_SECONDS", 5)
    with refusal("audio past 5 seconds"):
        towers.prepare([attachment("speech"), attachment("speech"), unreadable])


def test_text_only_users_import_no_decoder():
    code = "import sys, iron_serve.media.towers; print(*{'PIL', 'av', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_an_item_outlives_an_idle_unload(towers, device):
    [[item]] = towers.prepare([attachment("icon")])
    towers.unload()
    np.testing.assert_array_equal(finish(item.encode()), soft_tokens(towers, "icon"))
