import shutil

import pytest

from iron_serve.errors import StartupError
from iron_serve.home import home
from iron_serve.operators.npu.system import System
from iron_serve.weights import q4nx_folder
from iron_serve.weights.locate import ALIASES, locate, names_of
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.hub import mock_hub
from tests.support.servers import command, refusal

without_an_npu = pytest.mark.skipif(System().has_npu, reason="an NPU changes what the aliases mean")


@without_an_npu
def test_an_alias_that_does_not_know_the_capital_of_france_is_not_served(tmp_path):
    files = {"m.gguf": write_gguf(tmp_path / "m.gguf", "e2b").read_bytes()}
    with mock_hub({ALIASES["gemma4:e4b"]: files}, tmp_path) as (environment, _):
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "IRON_SERVE_HOME": str(tmp_path / "home")}
        shutil.copytree(home() / "kernels", tmp_path / "home/kernels")
        assert "capital of France" in refusal("--model", "gemma4:e4b", **environment)


@without_an_npu
def test_the_default_alias_downloads_only_the_model_and_only_once(tmp_path, monkeypatch):
    words = tiny.vocabulary()
    words[360], words[499] = "Paris", words[360]  # 360 is what these random weights answer
    monkeypatch.setattr(tiny, "vocabulary", lambda: words)
    model = write_gguf(tmp_path / "m.gguf", "e2b").read_bytes()
    files = {"README.md": b"", "gemma-4-E2B-it-mmproj.gguf": b"towers", "gemma-4-E2B_q4_0-it.gguf": model}
    with mock_hub({"google/gemma-4-E2B-it-qat-q4_0-gguf": files}, tmp_path) as (environment, requests):
        with command(**environment) as client:
            assert client.sdk.models.list().data[0].id == "gemma4"
            assert (
                client.chat(model="gemma4:e2b", max_tokens=3, ignore_eos=True).json()["usage"]["completion_tokens"] == 3
            )
        assert "q4_0-it.gguf" in client.log  # the progress bar
        assert not any("mmproj" in request or "README" in request for request in requests)
        requests.clear()
        with command("--model", "gemma4:e2b", **environment):
            assert requests == []


def test_with_an_npu_an_alias_is_fastflowlms_repository(tmp_path):
    files = dict.fromkeys([*q4nx_folder.FILES, "vision_weight.q4nx", "layer.xclbin"], b"{}")
    with mock_hub({"FastFlowLM/Gemma4-E4B-IT-NPU2": files}, tmp_path) as (environment, requests):
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HOME": str(tmp_path)}
        assert "model.q4nx is truncated" in refusal("--model", "gemma4:e4b", "--device", "npu-sim", **environment)
    assert {request.rpartition("/")[2] for request in requests if "resolve" in request} == set(q4nx_folder.FILES)


def test_a_folder_that_fastflowlm_downloaded_is_reused(tmp_path, monkeypatch):
    (folder := tmp_path / "models/Gemma4-E2B-IT-NPU2").mkdir(parents=True)
    for name in q4nx_folder.FILES:
        (folder / name).touch()
    monkeypatch.setenv("FLM_MODEL_PATH", str(tmp_path))
    assert locate("gemma4", npu=True) == locate(str(folder)) == locate(str(folder / "model.q4nx")) == folder


def test_a_safetensors_repository(tiny_folders, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_folders["llama"].iterdir()} | {"pytorch_model.bin": b""}
    with (
        mock_hub({"some/llama": files}, tmp_path) as (environment, requests),
        command("--model", "some/llama", **environment) as client,
    ):
        assert client.chat(model="some/llama", max_tokens=1).is_success
    assert not any("pytorch" in request for request in requests)


@without_an_npu
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_says_what_to_do(status, tmp_path):
    with mock_hub({ALIASES["gemma4:e4b"]: status}, tmp_path) as (environment, _):
        line = refusal("--model", "gemma4:e4b", **environment)
    assert all(words in line for words in (str(status), "gemma-4-E4B", "HF_TOKEN", "--model"))


def test_no_network(tmp_path):
    with mock_hub({}, tmp_path) as (environment, _):
        assert "Check the network" in refusal("--model", "some/other", HF_HUB_OFFLINE="1", **environment)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a.GGUF", "mmproj-a.gguf", "notes.txt"], "a.GGUF"),
        (["a-Q8_0.gguf", "a-Q4_0.gguf", "a-Q4_0_4_4.gguf", "mtp-a-Q4_0.gguf"], "a-Q4_0.gguf"),
        (["a-Q4_K_M.gguf", "a-q8_0.gguf", "config.json"], "a-q8_0.gguf"),
    ],
)
def test_a_folder_of_gguf_files(files, chosen, tmp_path):
    for name in files:
        (tmp_path / name).touch()
    assert locate(str(tmp_path)) == tmp_path / chosen


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "holds no model"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "a-Q4_0.gguf, b-Q4_0.gguf"),
        (["model.safetensors"], "no config.json"),
    ],
)
def test_an_unclear_folder_is_refused(files, cause, tmp_path):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(StartupError, match=cause):
        locate(str(tmp_path))


@pytest.mark.parametrize("name", ["", "gemma5", "models/missing.gguf", "./models/x", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(StartupError, match="not a file, a folder"):
        locate(name)


def test_the_listed_name_hides_the_path(tmp_path):
    (tmp_path / "a.gguf").touch()
    assert (names_of(str(tmp_path / "a.gguf"))[0], names_of(str(tmp_path))[0]) == ("a", tmp_path.name)
