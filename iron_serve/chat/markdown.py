"""The Markdown that the chat page and the terminal show, and how to show it as it grows."""

import re

from markdown_it import MarkdownIt


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


# HTML stays text and an image becomes a link. Without references, no block depends on another.
PARSER = _Parser("js-default").disable(["image", "reference"])


def split_settled(text: str) -> tuple[str, str]:
    """Split a growing text into the blocks that nothing can change any more, and the rest."""
    starts = [token.map[0] for token in PARSER.parse(text) if token.level == 0 and token.map]
    # The last block may yet join the one before it, as "2" joins a list when its dot arrives.
    settled = "".join(re.findall(r"[^\r\n]*(?:\r\n?|\n|\Z)", text)[: starts[-2]]) if len(starts) > 2 else ""
    return settled, text[len(settled) :]
