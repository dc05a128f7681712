from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span
from iron_serve.weights.config import rope_frequencies
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.logits import all_logits, log_softmax, relative_error

TOLERANCE = 2e-3


def error_of(weights, device, name, chunk=64):
    return relative_error(all_logits(weights, device, tiny.tokens(), chunk)[tiny.POSITIONS], tiny.golden_logits(name))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_match_past_the_window_and_across_chunks(name, tiny_folders, device):
    error = error_of(load_weights(tiny_folders[name], 16), device, name)
    print(f"{name}: relative L2 {error:.2e}")
    assert error < TOLERANCE


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_match_when_the_prompt_skips_the_shared_layers(name, tiny_folders, device):
    model, tokens = Model(load_weights(tiny_folders[name], 16), device, 512), tiny.tokens()
    kv = model.new_kv()
    assert len(model.forward([Span(kv, 0, tokens[:240], 0)])) == 0
    last_of_prompt = model.forward([Span(kv, 240, tokens[240:299], 1)]).copy()
    decoded = model.forward([Span(kv, 299, tokens[299:], 1)])
    assert relative_error(np.concatenate([last_of_prompt, decoded]), tiny.golden_logits(name)[-2:]) < TOLERANCE


def with_attention(config, kind, **changes):
    attentions = list(config.attentions)
    attentions[kind] = attentions[kind].model_copy(update=changes)
    return {"attentions": tuple(attentions)}


def with_earlier_donor(config, kind):
    *_, earlier, donor = config.kv_owners(kind)
    moved = [i > donor and layer.kv_layer == donor for i, layer in enumerate(config.layers)]
    layers = (
        layer.model_copy(update={"kv_layer": earlier}) if move else layer
        for layer, move in zip(config.layers, moved, strict=True)
    )
    return {"layers": tuple(layers)}


FAULTS = {
    "window one short": lambda c: with_attention(c, 0, window=tiny.WINDOW - 1),
    "window one long": lambda c: with_attention(c, 0, window=tiny.WINDOW + 1),
    "all pairs rotate in full layers": lambda c: with_attention(c, 1, frequencies=rope_frequencies(1e6, 128)),
    "RoPE exponent over the rotated part": lambda c: with_attention(
        c, 1, frequencies=[*rope_frequencies(1e6, 32), *[0] * 48]
    ),
    "full layers' RoPE base in sliding ones": lambda c: with_attention(c, 0, frequencies=rope_frequencies(1e6, 64)),
    "wrong sliding donor": lambda c: with_earlier_donor(c, 0),
    "wrong full donor": lambda c: with_earlier_donor(c, 1),
    "no soft cap": lambda c: {"soft_cap": None},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["e2b", "e4b"])
def test_the_comparison_notices_a_broken_detail(name, fault, tiny_folders, device):
    weights = load_weights(tiny_folders[name], 16)
    broken = replace(weights, config=weights.config.model_copy(update=FAULTS[fault](weights.config)))
    error = error_of(broken, device, name)
    print(f"{name}, {fault}: {error:.2e}")
    assert error > 2 * TOLERANCE


@pytest.mark.parametrize(("bits", "bound"), [(16, 1e-4), (8, 0.01), (4, 0.4)])
def test_kl_divergence_of_a_trained_model(bits, bound, smollm2, device):
    with np.load(tiny.GOLDEN / "smollm2.npz") as golden:
        embedding = load_file(smollm2 / "model.safetensors")["model.embed_tokens.weight"].astype(np.float32)
        want, ids = log_softmax(golden["hidden"] @ embedding.T), golden["ids"].tolist()
    got = log_softmax(all_logits(load_weights(smollm2, bits), device, ids))
    divergence = (np.exp(want) * (want - got)).sum(axis=1).mean()
    print(f"{bits} bits: mean KL {divergence:.5f} over {len(ids)} tokens")
    assert divergence < bound
