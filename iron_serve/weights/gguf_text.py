"""Rebuild the tokenizer and the text settings from a GGUF file's metadata."""

from typing import Any

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from iron_serve.weights.config import SamplingDefaults, TextConfig, unsupported

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe")
TURN_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}  # files often declare only one of these
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def text_config(metadata: dict[str, Any]) -> TextConfig:
    tokens = metadata["tokenizer.ggml.tokens"]
    bos, eos, eot = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot"))
    usually_adds_bos = metadata["tokenizer.ggml.model"] == "llama" or metadata.get("tokenizer.ggml.pre") in LLAMA3_NAMES
    sampling = {ours: metadata.get(f"general.sampling.{key}") for key, ours in SAMPLING_KEYS.items()}
    return TextConfig(
        template=metadata.get("tokenizer.chat_template"),
        controls=_controls(metadata),
        bos_token="" if bos is None else tokens[bos],
        eos_token="" if eos is None else tokens[eos],
        first_id=bos if metadata.get("tokenizer.ggml.add_bos_token", usually_adds_bos) else None,
        stop_ids=frozenset({eos, eot, *(i for i, token in enumerate(tokens) if token in TURN_ENDS)} - {None}),
        sampling=SamplingDefaults(**sampling),
    )


def tokenizer_json(metadata: dict[str, Any]) -> str:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if keys["model"] not in ("gemma4", "llama", "gpt2"):
        raise unsupported(f"the tokenizer model {keys['model']!r}")
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    merges = (
        _merges_by_score(vocabulary, keys["scores"]) if keys["model"] == "llama" else [_pair(m) for m in keys["merges"]]
    )
    tokenizer = (_byte_level if keys["model"] == "gpt2" else _sentence_piece)(keys, vocabulary, merges)
    tokenizer.add_tokens(_tokens_of(metadata, {TokenType.USER_DEFINED}))
    tokenizer.add_special_tokens(_controls(metadata))
    return tokenizer.to_str()


def _controls(metadata: dict[str, Any]) -> tuple[str, ...]:
    # Gemma's tool and thought markers are filed as user-defined, only so that llama.cpp prints them.
    markers = {TokenType.USER_DEFINED} if metadata["tokenizer.ggml.model"] == "gemma4" else set()
    return _tokens_of(metadata, {TokenType.CONTROL, TokenType.UNKNOWN, *markers})


def _tokens_of(metadata: dict[str, Any], kinds: set[TokenType]) -> tuple[str, ...]:
    typed = zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True)
    return tuple(token for token, kind in typed if kind in kinds)


def _pair(merge: str) -> tuple[str, str]:
    left, _, right = merge.partition(" ")
    return left, right


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece lists no merges: any two pieces that spell a third merge, the best-scored result first."""
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    splits = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, len(token)))
    return [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]


def _sentence_piece(keys: dict[str, Any], vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if keys.get("add_space_prefix", keys["model"] == "llama") else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    name = keys.get("pre", "gpt-2")
    if name not in (*LLAMA3_NAMES, "smollm", "gpt-2"):
        raise unsupported(f"the pre-tokenizer {name!r}")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in LLAMA3_NAMES, byte_level=True))
    digits = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    words = pre_tokenizers.Split(Regex(LLAMA3_WORDS if name in LLAMA3_NAMES else GPT2_WORDS))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, words])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
