import json
import lzma
import os
import shutil
from pathlib import Path

import gguf
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import settings

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.operators.cpu import Device
from iron_serve.weights.config import GEMMA4_TEXT
from iron_serve.weights.gguf_file import read_metadata
from iron_serve.weights.gguf_text import text_config, tokenizer_json
from iron_serve.weights.locate import locate
from tests.support import tiny
from tests.support.gguf_files import add_tokenizer, finish

GEMMA4_FILES = "IRON_SERVE_TEST_GEMMA4"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isa(pytestconfig):
    """The tests have a home of their own, which keeps the compiled kernels from one run to the next."""
    os.environ["IRON_SERVE_HOME"] = str(home := pytestconfig.cache.mkdir("home"))
    chosen, kernels = prepare_kernels(), home / "kernels"
    compiled = {path: path.stat().st_mtime_ns for path in kernels.rglob("*.nb?")}
    yield chosen
    for folder in home.iterdir():
        if folder.name != "kernels":
            shutil.rmtree(folder, ignore_errors=True)
    late = [path.name for path in kernels.rglob("*.nb?") if compiled.get(path) != path.stat().st_mtime_ns]
    assert not late, "a kernel that the first start does not compile makes every start compile them all"


@pytest.fixture(scope="session")
def device(isa):
    return Device(isa, 2)


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    return {name: tiny.write_folder(tmp_path_factory.mktemp("tiny") / name, name) for name in tiny.CONFIGS}


@pytest.fixture(scope="session")
def smollm2():
    return locate(SMOLLM2)


@pytest.fixture(scope="session")
def gemma4_file(tmp_path_factory):
    """Return a function that finds one of Google's files, such as "e2b/config.json", or skips the test."""
    unpacked = tmp_path_factory.mktemp("gemma4") / "tokenizer.json"

    def find(name):
        if folder := os.environ.get(GEMMA4_FILES):
            if name == "tokenizer.json" and not unpacked.exists():
                unpacked.write_bytes(lzma.decompress(Path(folder, "tokenizer.json.xz").read_bytes()))
            return unpacked if name == "tokenizer.json" else Path(folder, name)
        size, _, file = name.rpartition("/")
        try:
            # The 31B repository has the tokenizer that the QAT releases ship.
            return Path(hf_hub_download(f"google/gemma-4-{(size or '31b').upper()}-it", file))
        except OSError as error:
            pytest.skip(f"{GEMMA4_FILES} is not set, and the Hub did not give {name}: {type(error).__name__}")

    return find


@pytest.fixture(scope="session")
def gemma(gemma4_file, tmp_path_factory):
    """Google's tokenizer and template, after a trip through a GGUF file."""
    spec, folder = json.loads(gemma4_file("tokenizer.json").read_bytes()), tmp_path_factory.mktemp("gemma")
    writer, vocabulary = gguf.GGUFWriter(folder / "v.gguf", "gemma4"), spec["model"]["vocab"]
    template = gemma4_file("e2b/chat_template.jinja").read_text(encoding="utf-8")
    controls = {token["content"] for token in spec["added_tokens"]}
    add_tokenizer(writer, sorted(vocabulary, key=vocabulary.get), controls, spec["model"]["merges"], template)
    metadata, _ = read_metadata(finish(writer, folder / "v.gguf"))
    (folder / "tokenizer.json").write_text(tokenizer_json(metadata), encoding="utf-8")
    text = text_config(metadata).model_copy(update=GEMMA4_TEXT)
    return Tokenizer(folder / "tokenizer.json", text.controls), text
