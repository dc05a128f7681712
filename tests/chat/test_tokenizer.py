import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.weights.gguf_text import text_config, tokenizer_json

PIECES = [
    "<",
    "|turn>",
    "<|turn>",
    "<turn|>",
    '<|"|>',
    "<|im_end|>",
    "\ufdd0",
    "\ue000",
    "\ue001",
    "\ufdd0\uf8ff",
    " ",
    "\n",
    "1234",
    "it's",
    "<td>",
]
TEXTS = st.lists(
    st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=6)
).map("".join)


def test_a_tokenizer_from_gguf_passes_the_vectors(gemma, gemma4_file):
    tokenizer, _ = gemma
    vectors = json.loads(gemma4_file("tokenizer_vectors.json").read_bytes())
    assert len(vectors) == 46
    for vector in vectors:
        assert tokenizer.encode(vector["text"]) == vector["ids"]
        assert b"".join(map(tokenizer.spelling, vector["ids"])).decode() == vector["text"]


@pytest.fixture(scope="module", params=["gemma", "smollm2"])
def ours_and_published(request, tmp_path_factory):
    if request.param == "gemma":
        ours, path = request.getfixturevalue("gemma")[0], request.getfixturevalue("gemma4_file")("tokenizer.json")
    else:
        path = request.getfixturevalue("smollm2") / "tokenizer.json"
        spec = json.loads(path.read_bytes())
        tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
        keys = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": spec["model"]["merges"]}
        keys["token_type"] = [3 if i < len(spec["added_tokens"]) else 1 for i in range(len(tokens))]
        metadata, rebuilt = (
            {f"tokenizer.ggml.{key}": value for key, value in keys.items()},
            tmp_path_factory.mktemp("t") / "t.json",
        )
        rebuilt.write_text(tokenizer_json(metadata), encoding="utf-8")
        ours = Tokenizer(rebuilt, text_config(metadata).controls)
    return ours, tokenizers.Tokenizer.from_file(path).compile()


@given(TEXTS, TEXTS)
def test_escaped_text_is_ordinary_and_raw_text_is_not(ours_and_published, left, right):
    ours, published = ours_and_published
    ordinary = ours.encode_escaped(ours.escape(left) + ours.escape(right))
    assert ordinary == published.encode(left + right, encode_special_tokens=True).ids
    assert not any(map(ours.is_control, ordinary))
    assert b"".join(map(ours.spelling, ordinary)).decode(errors="replace") == published.decode(ordinary)
    assert ours.encode(left) == published.encode(left).ids


def test_half_a_surrogate_pair_is_replaced(gemma):
    assert gemma[0].encode("a\ud83d") == gemma[0].encode("a\ufffd")


def test_sentencepiece_merges_follow_the_scores(tmp_path):
    keys = {
        "model": "llama",
        "tokens": ["▁", "a", "b", "c", "ab", "bc", "▁a"],
        "scores": [0, 0, 0, 0, -3, -1, -2],
        "token_type": [1] * 7,
    }
    (tmp_path / "t.json").write_text(
        tokenizer_json({f"tokenizer.ggml.{key}": value for key, value in keys.items()}), "utf-8"
    )
    assert Tokenizer(tmp_path / "t.json", ()).encode("abc cab") == [6, 5, 0, 3, 4]
