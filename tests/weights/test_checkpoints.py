import json
import os
import tracemalloc

import gguf
import numpy as np
import pytest

from iron_serve.errors import StartupError
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.packed import load_weights
from tests.support import tiny
from tests.support.gguf_files import Type, write_gguf
from tests.support.logits import all_logits, relative_error

TOKENS = tiny.tokens()[:40]


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_gguf_matches_transformers(name, tmp_path, device):
    weights = load_weights(write_gguf(tmp_path / "m.gguf", name, Type.BF16), 16)
    assert relative_error(all_logits(weights, device, tiny.tokens())[tiny.POSITIONS], tiny.golden_logits(name)) < 2e-3


@pytest.mark.parametrize(
    ("kind", "bits", "layers", "head"),
    [
        (Type.Q4_0, 16, "Q4_0", "Q4_0"),
        (Type.Q4_1, 8, "Q4_1", "Q4_1"),
        (Type.Q8_0, 4, "Q8_0", "Q8_0"),
        (Type.Q5_1, 8, "Q8_0", "Q8_0"),
        (Type.F16, 8, "Q8_0", "Q8_0"),
        (Type.F32, 4, "Q4_0", "Q8_0"),
        (Type.Q5_0, 16, "BF16", "BF16"),
    ],
)
def test_each_type_gives_the_model_that_it_stores(kind, bits, layers, head, tmp_path, device):
    weights = load_weights(write_gguf(tmp_path / "m.gguf", "llama", kind), bits)
    assert (weights.matrices["blk.0.ffn_up"].layout.name, weights.matrices["output"].layout.name) == (layers, head)
    stored = {
        name: gguf.dequantize(gguf.quantize(np.float32(values), kind), kind) if values.ndim == 2 else values
        for name, values in tiny.weights("llama").items()
    }
    exact = load_weights(tiny.write_folder(tmp_path / "exact", "llama", tensors=stored), 16)
    error = relative_error(all_logits(weights, device, TOKENS), all_logits(exact, device, TOKENS))
    assert error < (0.5 if (kind, bits) == (Type.F32, 4) else 0.06)


def test_a_sharded_multimodal_checkpoint_is_the_same_model(tiny_folders, tmp_path, device):
    text = {key: value for key, value in tiny.CONFIGS["e4b"].items() if key != "global_head_dim"}
    text["per_layer_config"] = {f"{i:02}": {"head_dim": 128} for i in (2, 5, 8)}
    tensors = {
        name.replace("model.", "model.language_model.", 1): values for name, values in tiny.weights("e4b").items()
    }
    tensors["model.vision_tower.encoder.layers.0.mlp.up_proj.weight"] = np.zeros((3, 3), np.int8)
    tensors["model.language_model.layers.8.self_attn.k_proj.weight"] = np.full((3, 3), np.nan, np.float32)  # unused
    folder = tiny.write_folder(tmp_path, "e4b", {"model_type": "gemma4", "text_config": text}, tensors, shards=3)
    ours, plain = (all_logits(load_weights(source, 8), device, TOKENS) for source in (folder, tiny_folders["e4b"]))
    np.testing.assert_array_equal(ours, plain)


def test_gemma_ignores_what_its_files_declare(tmp_path):
    folder = tiny.write_folder(tmp_path / "m", "e2b")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.1}')
    for source in folder, write_gguf(tmp_path / "m.gguf", "e2b"):
        text = load_weights(source, 8).text
        assert (text.stop_ids, text.first_id) == ({1, 106, 50}, 2)
        assert text.sampling.model_dump(exclude_none=True) == {"temperature": 1, "top_k": 64, "top_p": 0.95}


def test_other_models_keep_their_own_settings(tmp_path):
    folder = tiny.write_folder(tmp_path, "llama")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8], "temperature": 0.1, "top_k": null}')
    text = load_weights(folder, 8).text
    assert (text.stop_ids, text.first_id, text.sampling.model_dump(exclude_none=True)) == (
        {1, 7, 8},
        None,
        {"temperature": 0.1},
    )


@pytest.mark.parametrize(
    ("size", "donors", "mlp_widths", "weights"),
    [("e2b", {13, 14}, {6144, 12288}, 564 + 1299), ("e4b", {22, 23}, {10240}, 2286 + 1659)],
)
def test_googles_configs(size, donors, mlp_widths, weights, gemma4_file):
    config = model_config(json.loads(gemma4_file(f"{size}/config.json").read_bytes()))
    assert {layer.kv_layer for i, layer in enumerate(config.layers) if layer.kv_layer != i} == donors
    assert {layer.mlp_width for layer in config.layers} == mlp_widths
    assert [(a.head_size, a.window, np.count_nonzero(a.frequencies)) for a in config.attentions] == [
        (256, 512, 128),
        (512, None, 64),
    ]
    matrices = [shape for name, shape in config.weight_shapes() if name.startswith("blk") and len(shape) == 2]
    assert sum(map(np.prod, matrices)) / 1e6 == pytest.approx(weights, abs=1)


@pytest.mark.parametrize(
    ("size", "cause"), [("12b", "gemma4_unified"), ("26b-a4b", "mixture of experts"), ("31b", "31B")]
)
def test_larger_gemmas_are_refused_by_name(size, cause, gemma4_file):
    with pytest.raises(StartupError, match=cause):
        model_config(json.loads(gemma4_file(f"{size}/config.json").read_bytes()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen3"}, "'qwen3' is not supported"),
        ({"attention_bias": True}, "biases"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ({"quantization_config": {"bits": 4}}, "own quantisation"),
        ({"hidden_size": 100}, "100 is not a multiple of 32"),
        ({"hidden_size": 128}, r"token_embd has the shape \(500, 96\)"),
        ({"num_hidden_layers": 4}, "lacks the tensor blk.3"),
        ({"num_hidden_layers": 2}, "has 3 layers"),
        ({"num_hidden_layers": "three"}, "num_hidden_layers Input should be a valid integer"),
        ({"rms_norm_eps": float("inf")}, "epsilon Input should be a finite number"),
        ({"num_key_value_heads": 4}, "cannot share 4 KV heads"),
    ],
)
def test_a_wrong_config_is_refused(change, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        load_weights(tiny.write_folder(tmp_path, "llama", tiny.CONFIGS["llama"] | change), 8)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(file, tmp_path):
    path = tiny.write_folder(tmp_path, "llama") / file
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(StartupError, match=file):
        load_weights(tmp_path, 8)


@pytest.mark.parametrize("kept", [0, 0.000005, 0.001, 0.006, 0.5, 0.9999])
def test_a_truncated_gguf_is_named(kept, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama")
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(StartupError, match=r"m\.gguf is (truncated|not a GGUF)"):
        load_weights(path, 8)


def test_another_architecture_is_named(tmp_path):
    with pytest.raises(StartupError, match="'qwen3' is not supported"):
        load_weights(write_gguf(tmp_path / "m.gguf", "llama", architecture="qwen3"), 8)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_nan_weights_are_named(bits, tmp_path):
    tensors = tiny.weights("llama")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] = np.nan
    with pytest.raises(StartupError, match=r"blk\.1\.ffn_up"):
        load_weights(tiny.write_folder(tmp_path, "llama", tensors=tensors), bits)


@pytest.mark.parametrize("spell", [float, str])
def test_counts_spelt_another_way(spell):
    clean = tiny.CONFIGS["e2b"]
    assert model_config({k: spell(v) if type(v) is int else v for k, v in clean.items()}) == model_config(clean)


def test_files_saved_by_windows_editors(tiny_folders, tmp_path):
    folder = tiny.write_folder(tmp_path, "llama")
    for name in "config.json", "tokenizer.json", "chat_template.jinja":
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    edited, clean = load_weights(folder, 8), load_weights(tiny_folders["llama"], 8)
    assert (edited.config, edited.text) == (clean.config, clean.text)


def test_the_cache_follows_the_source_and_never_changes_it(tmp_path):
    folder = tiny.write_folder(tmp_path, "llama")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    first = load_weights(folder, 8)
    made = first.tokenizer.stat().st_mtime_ns
    assert load_weights(folder, 8).tokenizer.stat().st_mtime_ns == made
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    (folder / "chat_template.jinja").write_text("new")
    assert load_weights(folder, 8).text.template == "new"


def test_conversion_holds_no_whole_tensor(tmp_path):
    big = np.ones((200_000, 96), np.float32)
    tensors = tiny.weights("llama") | {"lm_head.weight": big, "model.embed_tokens.weight": big}
    tiny.write_folder(tmp_path, "llama", tiny.CONFIGS["llama"] | {"vocab_size": len(big)}, tensors)
    tracemalloc.start()
    load_weights(tmp_path, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 2  # the packed result itself is over a quarter


def test_a_checkpoint_replaced_while_serving_is_an_error_and_not_garbage(tmp_path):
    table = load_weights(tiny.write_folder(tmp_path, "llama"), 8).tables["token_embd"]
    os.utime(tmp_path / "model.safetensors", (1, 1))
    with pytest.raises(OSError, match="has changed"):
        table.lookup(np.array([1]))


def test_a_model_that_would_swap_is_refused(tiny_folders, monkeypatch, tmp_path):
    (tmp_path / "limit").write_text(str(2**29))
    monkeypatch.setattr("iron_serve.machine.MEMORY_LIMIT", tmp_path / "limit")
    with pytest.raises(StartupError, match=r"needs 0\.6 GiB of memory, but only 0\.5"):
        load_weights(tiny_folders["llama"], 8)


def test_every_route_to_a_model_shares_one_conversion(tmp_path, monkeypatch):
    monkeypatch.setenv("IRON_SERVE_HOME", str(tmp_path / "home"))
    folder = tiny.write_folder(tmp_path / "model", "llama")
    file = write_gguf(tmp_path / "m.gguf", "llama")
    (tmp_path / "link").symlink_to(folder)
    for source in folder, tmp_path / "link", folder / ".." / "model", file, folder / ".." / "m.gguf":
        load_weights(source, 16)
    assert len(list((tmp_path / "home").glob("models/*/manifest.json"))) == 2
