import json
import logging
import subprocess

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open

from iron_serve.errors import StartupError
from iron_serve.weights import q4nx_export
from iron_serve.weights.formats import read_checkpoint
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.packed import load_weights
from iron_serve.weights.quantize import round_with_minimums
from tests.npu import models
from tests.support.gguf_files import Type
from tests.support.logits import all_logits, relative_error
from tests.support.servers import COMMAND

LAYER = "model.layers.1."
TYPES = {"token_embd": Type.Q8_0, "output": Type.Q8_0, "per_layer_model_proj": Type.F16, "blk.1.attn_k": Type.Q4_1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = models.config("e2b", [True, False, True], shared=1)
    return models.write_model(tmp_path_factory.mktemp("q4nx") / "m.gguf", config, lambda n: TYPES.get(n, Type.Q4_0))


@pytest.fixture(scope="module")
def folder(source):
    result = subprocess.run([*COMMAND, "convert", source, source.parent / "out"], capture_output=True, text=True)
    assert "the head is rounded anew, from Q8_0" in result.stderr
    return source.parent / "out"


def original(source, name):
    return read_checkpoint(source).tensors[name].whole()


def stored(folder, name):
    with safe_open(folder / "model.q4nx", "numpy") as file:
        return file.get_tensor(name)


@pytest.mark.parametrize(
    ("size", "header_bytes", "file_bytes", "counts"),
    [("e2b", 81_048, 4_671_875_302, [2, 459, 248]), ("e4b", 97_256, 7_142_621_252, [2, 550, 297])],
)
def test_full_models_have_the_published_sizes(size, header_bytes, file_bytes, counts, gemma4_file):
    entries = q4nx_export.header(model_config(json.loads(gemma4_file(f"{size}/config.json").read_bytes())))
    assert len(q4nx_export.serialised(entries)) == 8 + header_bytes
    assert 8 + header_bytes + max(entry["data_offsets"][1] for entry in entries.values()) == file_bytes
    assert [sum(entry["dtype"] == dtype for entry in entries.values()) for dtype in ("F32", "BF16", "I8")] == counts


def test_names_and_shapes_are_the_published_ones(folder):
    with safe_open(folder / "model.q4nx", "numpy") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward", "post")
    blocks = {"self_attn.q": 768, "self_attn.k": 96, "self_attn.v": 96, "self_attn.o": 768}
    blocks |= dict.fromkeys(("mlp.up", "mlp.gate", "mlp.down"), 1152)
    assert {name.removeprefix(LAYER): shape for name, shape in shapes.items() if name.startswith(LAYER)} == {
        **{f"{name}_proj.weight": (count, 5120) for name, count in blocks.items()},
        **{f"{name}_layernorm.weight": (1536,) for name in norms},
        **{f"self_attn.{name}_norm.weight": (512,) for name in "qk"},
        "layer_output_scale.weight": (1,),
        "inp_gate.weight": (8, 1536, 32),
        "inp_gate.weight_prefill": (4, 6, 16384),
        "per_layer_projection.weight": (48, 256, 32),
        "per_layer_projection.weight_prefill": (24, 1, 16384),
    }
    assert {name: shape for name, shape in shapes.items() if ".layers." not in name} == {
        "model.embed_tokens.weight": (1024, 1536),
        "model.embed_tokens.weight.scale": (1024, 48),
        "model.per_layer_token_embd.weight": (1024, 768),
        "model.per_layer_token_embd.weight.scale": (1024, 24),
        "lm_head.weight": (192, 5120),
        "model.norm.weight": (1536,),
        "model.per_layer_proj_norm.weight": (256,),
        **{f"model.per_layer_model_proj.weight_layer{i}": (8, 1536, 32) for i in range(3)},
        "model.per_layer_model_proj.weight_prefill": (12, 6, 16384),
        "rope_freqs.weight": (256,),
    }


@pytest.mark.parametrize("part", ["k", "v"], ids=["Q4_1", "Q4_0"])
def test_a_block_follows_the_published_formulas(part, source, folder):
    want, blocks = original(source, f"blk.1.attn_{part}"), stored(folder, f"{LAYER}self_attn.{part}_proj.weight")
    outputs, inputs = np.indices(want.shape)
    block, r, c = outputs // 32 * 6 + inputs // 256, outputs % 32, inputs % 256
    nibble, header = 4096 * (r // 16) + 16 * c + r % 16, blocks.view(bfloat16)[:, :512].astype(np.float32)
    codes = blocks.view(np.uint8)[block, 1024 + nibble // 2] >> 4 * (nibble % 2) & 15
    got = header[block, 256 + 32 * (c // 32) + r] + header[block, 32 * (c // 32) + r] * codes
    assert relative_error(got, want) < 0.007  # bf16 scales; a new rounding would cost 0.08
    np.testing.assert_allclose(original(folder, f"blk.1.attn_{part}"), got, rtol=0, atol=1e-7)


def test_tilings_and_tables_follow_the_published_formulas(source, folder):
    want = original(source, "per_layer_model_proj").astype(bfloat16)
    n, k = np.indices(want.shape)
    prefill, decode = (stored(folder, f"model.per_layer_model_proj.weight_{end}") for end in ("prefill", "layer1"))
    np.testing.assert_array_equal(prefill[n // 64, k // 256, 256 * (n % 64) + k % 256], want)
    np.testing.assert_array_equal(decode[n[:256] // 32, k[:256], n[:256] % 32], want[256:512])
    for ours, theirs, factor in ("token_embd", "embed_tokens", 1536**0.5), ("per_layer_token_embd",) * 2 + (16,):
        codes, scales = (stored(folder, f"model.{theirs}.weight{end}") for end in ("", ".scale"))
        assert relative_error(codes * scales.repeat(32, axis=1), factor * original(source, ours)) < 0.006


def test_the_cpu_serves_the_folder(source, folder, device):
    ours, theirs = (all_logits(load_weights(path, 8), device, list(range(40))) for path in (folder, source))
    assert relative_error(ours, theirs) < 0.09  # nearly all of it from the 4-bit head


def test_the_npu_gets_the_same_matrices_from_either_and_says_what_changed(source, folder, caplog):
    with caplog.at_level(logging.INFO):
        ours = load_weights(folder, 8, npu=True)
        assert not caplog.text
        theirs = load_weights(source, 8, npu=True)
    assert "head is rounded anew" in caplog.text
    assert "narrowed to bf16" in caplog.text
    assert ours.config.layers == theirs.config.layers
    for name, matrix in ours.matrices.items():
        assert np.array_equal(matrix.panels, theirs.matrices[name].panels), name


def test_a_config_with_only_the_keys_that_fastflowlm_reads(folder, tmp_path):
    for path in folder.iterdir():
        if path.name != "config.json":
            (tmp_path / path.name).hardlink_to(path)
    config = json.loads((folder / "config.json").read_bytes())
    del config["layer_types"], config["model_type"], config["max_position_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"flm_version": "0.9.43", "rope_parameters": 1}))
    assert read_checkpoint(tmp_path).model == read_checkpoint(folder).model.model_copy(update={"context": 131072})
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 2048}))
    with pytest.raises(StartupError, match=r"embed_tokens.* is I8 \[1024, 1536\].*iron-serve convert"):
        read_checkpoint(tmp_path)


def test_refusals(source, folder, tiny_folders, tmp_path):
    with pytest.raises(StartupError, match="already exists"):
        q4nx_export.export(read_checkpoint(source), folder)
    with pytest.raises(StartupError, match="only Gemma 4 E2B and E4B, and this one is a llama model"):
        q4nx_export.export(read_checkpoint(tiny_folders["llama"]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_float_layers_need_bits_4(tmp_path):
    config = models.config("e2b", [True, False], shared=0)
    path = models.write_model(tmp_path / "m.gguf", config, lambda n: Type.F16 if "attn_k" in n else Type.Q4_0)
    with pytest.raises(StartupError, match=r"has F16 ones\. --bits 4"):
        load_weights(path, 8, npu=True)
    assert load_weights(path, 4, npu=True).matrices["blk.0.attn_k"].layout.name == "Q4NX"


def test_rounding_beats_q4_0_and_keeps_weights_that_are_on_its_grid():
    def error(weights):
        codes = round_with_minimums(weights)
        return relative_error(codes.codes * codes.scales.repeat(32, 1) + codes.minimums.repeat(32, 1), weights)

    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    on_grid = gguf.dequantize(gguf.quantize(weights, Type.Q4_0), Type.Q4_0)
    assert error(weights) < 0.92 * relative_error(on_grid, weights)
    assert error(on_grid) < 0.003
    assert not round_with_minimums(np.zeros((1, 32), np.float32)).scales.any()
