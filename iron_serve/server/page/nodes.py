"""Markdown as a tree of elements and strings, so that the page never parses HTML."""

from functools import lru_cache
from itertools import groupby
from typing import Any

from markdown_it.token import Token
from pygments import token as syntax
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from iron_serve.chat.markdown import PARSER

type Node = str | tuple[str, dict[str, str], list[Node]]  # text, or a tag with its attributes and children

DEEPEST = 32
LONGEST_COLOURED = 2**13  # characters; some lexers take quadratic time
COLOURS = {
    syntax.Comment: "comment",
    syntax.Keyword: "keyword",
    syntax.Operator.Word: "keyword",
    syntax.Name.Tag: "keyword",
    syntax.Generic.Deleted: "keyword",
    syntax.String: "string",
    syntax.Generic.Inserted: "string",
    syntax.Number: "number",
    syntax.Name.Builtin: "number",
    syntax.Name.Function: "name",
    syntax.Name.Class: "name",
}


def nodes(text: str, growing: bool = False) -> list[Node]:
    tokens = [token for block in PARSER.parse(text) for token in block.children or [block] if not token.hidden]
    unfinished = next((token for token in reversed(tokens) if token.nesting == 0), None) if growing else None
    parents: list[list[Node]] = [[]]
    for token in tokens:
        if token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            parents[-1].append(_leaf(token, coloured=token is not unfinished))
        elif len(parents) > DEEPEST:
            parents.append(parents[-1])
        else:
            parents.append([])
            parents[-2].append((token.tag, _attributes(token), parents[-1]))
    return parents[0]


def _attributes(token: Token) -> dict[str, str]:
    given = {name: str(value) for name, value in token.attrs.items()}
    if alignment := given.pop("style", ""):
        given["class"] = alignment.removeprefix("text-align:")
    return given


def _leaf(token: Token, coloured: bool) -> Node:
    match token.type:
        case "fence" | "code_block":
            language, code = "".join(token.info.split()[:1]), token.content.removesuffix("\n")
            coloured = coloured and len(code) <= LONGEST_COLOURED
            return "pre", {"lang": language}, _coloured(code, language) if coloured else [code]
        case "code_inline":
            return "code", {}, [token.content]
        case "softbreak" | "hardbreak" | "hr":
            return token.tag, {}, []
    return token.content


@lru_cache(16)  # a finished block is asked for again until it settles
def _coloured(code: str, language: str) -> list[Node]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return [code]
    runs = groupby(lexer.get_tokens(code), lambda pair: _colour(pair[0]))
    texts = [(colour, "".join(text for _, text in run)) for colour, run in runs]
    if "".join(text for _, text in texts) != code:  # the lexers of shell sessions drop an unfinished line
        return [code]
    return [("span", {"class": colour}, [text]) if colour else text for colour, text in texts]


def _colour(kind: Any) -> str:
    return next((colour for family, colour in COLOURS.items() if kind in family), "")
