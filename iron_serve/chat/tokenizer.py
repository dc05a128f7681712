"""Text to token ids and ids to bytes, with a way to keep text from ever being read as a control token."""

import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers import AddedToken, normalizers

# Control tokens are matched before the normaliser runs. So `escape` hides each character that could begin one behind
# a Unicode noncharacter, and the normaliser brings it back. Hiding whole spellings would miss those that a template
# joins from two strings.
ESCAPE = "\ufdd0"
NOTHING = ESCAPE + "\uf8ff"  # the normaliser removes it; until then it shields white space from a template's trim
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, path: Path, controls: Sequence[str]) -> None:
        editable = tokenizers.Tokenizer.from_file(path)
        self._byte_level = "ByteLevel" in repr(editable.decoder)
        hidden = [*sorted({spelling[0] for spelling in controls}), ESCAPE]
        self._escapes = {ord(character): ESCAPE + chr(0xE000 + index) for index, character in enumerate(hidden)}
        restore = [normalizers.Replace(escaped, chr(code)) for code, escaped in self._escapes.items()]
        editable.normalizer = normalizers.Sequence(
            [normalizers.Replace(NOTHING, ""), *restore, *filter(None, [editable.normalizer])]
        )
        editable.add_special_tokens([AddedToken(spelling, normalized=False, special=True) for spelling in controls])
        editable.padding = editable.truncation = None
        self._compiled = editable.compile()
        self._added = {id_: token.content for id_, token in self._compiled.added_tokens.items()}
        self.controls = {token.content: id_ for id_, token in self._compiled.added_tokens.items() if token.special}

    def escape(self, text: str) -> str:
        """Return text that `encode_escaped` reads as ordinary, wherever it is placed."""
        return text.translate(self._escapes)

    def encode_escaped(self, text: str) -> list[int]:
        # JavaScript clients cut strings inside surrogate pairs.
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return self._compiled.encode(whole, add_special_tokens=False).ids

    def encode(self, text: str) -> list[int]:
        """Encode a raw prompt, in which control tokens mean what they spell."""
        return self.encode_escaped(text.replace(ESCAPE, self.escape(ESCAPE)))

    def is_control(self, token: int) -> bool:
        return self._added.get(token) in self.controls

    def spelling(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self._compiled.id_to_token(token) or ""  # a model may have more rows than its tokenizer
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(piece)) else piece.replace("▁", " ").encode()
