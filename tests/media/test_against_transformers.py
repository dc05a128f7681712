import numpy as np
import pytest

from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span
from iron_serve.media import audio, images, mel, sounds, vision
from iron_serve.media.files import TowerFiles
from iron_serve.media.prompt import splice
from iron_serve.media.towers import Towers
from iron_serve.weights.packed import load_weights
from tests.media.samples import HIDDEN, NAMES, attachment, finish, soft_error
from tests.support import tiny_towers
from tests.support.logits import relative_error
from tests.support.tiny_towers import KEPT, KEPT_PATCHES, LAST_ROWS, MARKERS, PROMPTS, golden

TOLERANCES = {"photo": 2e-3, "icon": 2e-3, "speech": 1e-5}  # the vision tower keeps its keys and values in bf16


def test_sizes_match_for_every_shape_and_budget():
    for height, width, budget, *size in golden()["sizes"].tolist():
        assert images.fitted_size(height, width, budget) == tuple(size), (height, width, budget)


def test_audio_token_counts_match():
    for length, count in golden()["lengths"].tolist():
        samples = np.zeros(length, np.float32)
        assert mel.token_count(samples) == count == -(-len(mel.log_mel(samples)) // 4), length


@pytest.mark.parametrize("name", tiny_towers.IMAGES)
def test_patches_and_their_positions_match(name):
    grid, (x, y) = images.patches(images.read_image(attachment(name))), golden()[f"{name} positions"].T
    np.testing.assert_array_equal(grid[y, x], golden()[f"{name} patches"])
    np.testing.assert_array_equal(grid.reshape(-1, 768)[KEPT_PATCHES], golden()[f"{name} patches"])


def test_the_spectrogram_matches():
    spectrogram = mel.log_mel(sounds.read_sound(attachment("speech"), 30))
    np.testing.assert_allclose(spectrogram[KEPT], golden()["speech mel"], atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_soft_tokens_match(name, towers):
    error = soft_error(towers, name)
    print(f"{name}: relative L2 {error:.2e}")
    assert error < TOLERANCES[name]


@pytest.mark.parametrize("name", NAMES)
def test_towers_keep_8_bits_when_the_text_has_4(name, folder, device):
    error = soft_error(Towers(TowerFiles(folder, HIDDEN), device, 4), name)
    print(f"{name}, 8 bits: relative L2 {error:.2e}; transformers in bf16: {golden()[f'{name} bf16 error']:.2e}")
    assert error < 3 * golden()[f"{name} bf16 error"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_match_with_media_across_chunks(prompt, folder, towers, device):
    files = towers.prepare([attachment(part) for part in PROMPTS[prompt] if part in NAMES])
    tokens, media = splice(tiny_towers.prompt_tokens(prompt), files, MARKERS.get)
    assert len(tokens) == golden()[f"{prompt} length"]
    soft = {at: row for item in media for at, row in enumerate(finish(item.encode()), item.start)}
    model = Model(load_weights(folder, 16), device, 512)
    kv, last = model.new_kv(), len(tokens) - LAST_ROWS
    for start in range(0, last, 50):
        model.forward([Span(kv, start, tokens[start : min(start + 50, last)], 0, soft=soft)])
    error = relative_error(model.forward([Span(kv, last, tokens[last:], LAST_ROWS)]), golden()[f"{prompt} logits"])
    print(f"{prompt}: relative L2 {error:.2e}")
    assert error < 5e-3


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(
    ("name", "linear"),
    [
        *(("icon", f"{x}_proj") for x in ("q", "k", "v", "o", "gate", "up", "down")),
        *(("speech", x) for x in ("q_proj", "k_proj", "v_proj", "post", "ffw_layer_1", "ffw_layer_2")),
        *(("speech", x) for x in ("linear_start", "linear_end")),
    ],
)
def test_the_comparison_notices_each_missing_bound(name, linear, side, device, tmp_path):
    tensors = tiny_towers.weights()
    for key in [key for key in tensors if f".{linear}.{side}_" in key]:
        tensors[key] = np.asarray(tensors[key] * np.inf, np.float32)
    towers = Towers(TowerFiles(tiny_towers.write_folder(tmp_path, tensors), HIDDEN), device, 16)
    assert soft_error(towers, name) > 2 * TOLERANCES[name]


@pytest.mark.parametrize(
    ("name", "module", "constant", "wrong"), [("icon", vision, "ROPE_BASE", 1e4), ("speech", audio, "SCORE_CAP", 500)]
)
def test_the_comparison_notices_a_wrong_constant(name, module, constant, wrong, towers, monkeypatch):
    monkeypatch.setattr(module, constant, wrong)
    assert soft_error(towers, name) > 2 * TOLERANCES[name]
