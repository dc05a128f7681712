import json

import gguf
import pytest

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.weights.gguf_file import read_metadata
from iron_serve.weights.gguf_text import text_config, tokenizer_json
from tests.support.gguf_files import add_tokenizer, finish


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
    text = text_config(metadata)
    return Tokenizer(folder / "tokenizer.json", text.controls), text
