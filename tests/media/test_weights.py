import json
import os
import subprocess
import sys

import numpy as np
import pytest

from iron_serve.media import weights
from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from tests.media.samples import HIDDEN, NAMES, attachment, refusal, soft_error, soft_tokens
from tests.support import tiny_towers
from tests.support.gguf_files import Type, write_gguf
from tests.support.hub import COMMIT, mock_hub
from tests.support.logits import relative_error
from tests.support.tower_files import write_fastflow, write_mmproj


def towers_of(source, device, bits=16):
    return Towers(TowerFiles(source, HIDDEN), device, bits)


@pytest.mark.parametrize("form", ["mmproj", "FastFlowLM"])
def test_each_form_of_the_weights_gives_the_same_soft_tokens(form, towers, device, tmp_path):
    source = (
        write_mmproj(tmp_path / "mmproj.gguf").with_name("m.gguf") if form == "mmproj" else write_fastflow(tmp_path)
    )
    other = towers_of(source, device)
    np.testing.assert_array_equal(soft_tokens(other, "icon"), soft_tokens(towers, "icon"))
    bound = 1e-5 if form == "mmproj" else 5e-3  # FastFlowLM rounds a softplus to bf16
    assert relative_error(soft_tokens(other, "speech"), soft_tokens(towers, "speech")) < bound


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_quantised_mmproj_runs(name, device, tmp_path):
    write_mmproj(tmp_path / "mmproj-Q8_0.gguf", Type.Q8_0)
    assert soft_error(towers_of(tmp_path / "m.gguf", device, 8), name) < 3 * tiny_towers.golden()[f"{name} bf16 error"]


def test_the_models_own_mmproj_is_chosen_from_a_crowded_folder(tmp_path):
    def widen(tensors):
        tensors["mm.input_projection.weight"] = np.ones((2 * HIDDEN, 128), np.float32)

    write_mmproj(tmp_path / "gemma-4-E4B_q4_0-it-mmproj.gguf", edit=widen)
    write_mmproj(tmp_path / "gemma-3-E2B_q4_0-it-mmproj.gguf", projector="gemma3")
    write_mmproj(tmp_path / "mmproj-someones-finetune.gguf")
    (tmp_path / "._gemma-4-E2B_q4_0-it-mmproj.gguf").write_bytes(b"what macOS leaves on other file systems")
    right = write_mmproj(tmp_path / "gemma-4-E2B-it-mmproj.gguf")
    assert TowerFiles(tmp_path / "gemma-4-E2B_q4_0-it.gguf", HIDDEN).on_disk("image").files == [right]


def test_a_tower_is_converted_once_and_again_when_its_file_changes(device, tmp_path, monkeypatch):
    def double(tensors):
        tensors["mm.input_projection.weight"] *= 2

    write_mmproj(tmp_path / "mmproj.gguf")
    first = soft_tokens(towers_of(tmp_path / "m.gguf", device), "icon")
    with monkeypatch.context() as patch:
        patch.delattr(weights, "Converter")
        np.testing.assert_array_equal(soft_tokens(towers_of(tmp_path / "m.gguf", device), "icon"), first)
    write_mmproj(tmp_path / "mmproj.gguf", edit=double)
    np.testing.assert_array_equal(soft_tokens(towers_of(tmp_path / "m.gguf", device), "icon"), 2 * first)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("v.blk.1.ffn_up.weight"), "lacks the tensor v.blk.1.ffn_up"),
        (lambda t: t.pop("v.blk.1.attn_q.weight"), "lacks the tensor v.blk.1.attn_q"),
        (lambda t: t.pop("v.blk.0.attn_k.output_max"), "lacks the tensor v.blk.0.attn_k.output_max"),
        (lambda t: t.update({"v.blk.0.ln1.weight": np.ones(96, np.float32)}), r"shape \(96,\), but \(128,\)"),
        (lambda t: t["v.blk.1.attn_v.weight"].put(5, np.nan), "not finite"),
        (lambda t: t.update({"v.patch_embd.weight": np.ones(96, np.float32)}), "unknown layout"),
    ],
)
def test_a_damaged_tower_is_named_and_the_other_still_works(edit, cause, device, tmp_path):
    write_mmproj(tmp_path / "mmproj.gguf", edit=edit)
    towers = towers_of(tmp_path / "m.gguf", device)
    with refusal(cause, status=503):
        soft_tokens(towers, "icon")
    assert soft_error(towers, "speech") < 1e-5


def test_a_file_cut_short_is_named_and_can_be_replaced_without_a_restart(device, tmp_path):
    path, towers = write_fastflow(tmp_path) / "vision_weight.q4nx", towers_of(tmp_path, device)
    os.truncate(path, path.stat().st_size // 2)
    with refusal(r"vision_weight\.q4nx is truncated", status=503):
        soft_tokens(towers, "icon")
    write_fastflow(tmp_path)
    assert soft_error(towers, "icon") < 2e-3


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_model_without_towers_refuses_media(name, tiny_folders, device, tmp_path):
    for towers, cause in (
        (towers_of(tiny_folders["e2b"], device), "include no .* encoder"),
        (towers_of(tmp_path / "m.gguf", device), "needs its mmproj file"),
    ):
        assert not towers.offers(attachment(name).kind)
        with refusal(cause):
            towers.prepare([attachment(name)])


FETCH = """
import json, sys
from iron_serve.media.files import TowerFiles
from iron_serve.weights.locate import locate
files = TowerFiles(locate("acme/gemma"), 96)
print(json.dumps([reader and reader.files[0].name for reader in (files.on_disk("image"), files.fetch("image"))]))
"""


@pytest.mark.parametrize("names", [["mmproj-F32.gguf", "mmproj-BF16.gguf"], []])
def test_the_mmproj_is_fetched_only_when_needed(names, tmp_path):
    files = dict.fromkeys(names, write_mmproj(tmp_path / "mmproj.gguf").read_bytes())
    files["gemma-Q4_0.gguf"] = write_gguf(tmp_path / "model.gguf", "e2b").read_bytes()
    listing = {"id": "acme/gemma", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    files[COMMIT] = json.dumps(listing).encode()  # the answer to .../revision/COMMIT
    with mock_hub({"acme/gemma": files}, tmp_path / "hub") as (environment, requests):
        environment = os.environ | environment | {"IRON_SERVE_HOME": str(tmp_path / "home")}
        result = subprocess.run([sys.executable, "-c", FETCH], env=environment, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    assert json.loads(result.stdout) == [None, names[1] if names else None]
    assert not any("F32" in request for request in requests)


@pytest.mark.parametrize(
    ("folder", "repository"),
    [
        (f"models--acme--gemma/snapshots/{'a1' * 20}", "acme/gemma"),
        (f"models--other--thing/models--acme--gemma/snapshots/{'a1' * 20}", "acme/gemma"),
        ("models--acme--gemma/snapshots/mine", None),
        (f"models--acme--gemma/backup/snapshots/{'a1' * 20}", None),
        (f"models--acme--gemma/snapshots/{'a1' * 20}/inner", None),
    ],
)
def test_towers_are_downloaded_only_into_a_revision_of_the_hubs_cache(folder, repository, tmp_path):
    assert TowerFiles(tmp_path / folder / "m.gguf", HIDDEN).repository == repository
