import pytest
from hypothesis import given
from hypothesis import strategies as st

from iron_serve.chat.markdown import split_settled
from iron_serve.server.page.nodes import nodes
from iron_serve.server.page.routes import LONGEST_MARKDOWN

BITS = [
    "\n",
    "\n\n",
    "\r\n",
    "\r",
    "\u2028",
    "a",
    "1",
    ". ",
    "- ",
    "# ",
    "> ",
    "    ",
    "```",
    "|a|b|",
    "|-|-|",
    "=",
    "*",
]


def text_of(tree):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in tree)


@given(st.lists(st.sampled_from([*BITS, *["\n\n"] * 4]), min_size=20, max_size=60).map("".join))
def test_a_text_drawn_as_it_grows_ends_as_if_drawn_whole(text):
    drawn, rest = [], ""
    for character in text:
        settled, rest = split_settled(rest + character)
        drawn += nodes(settled)
    assert drawn + nodes(rest) == nodes(text)


def test_only_the_last_two_blocks_are_drawn_again():
    assert split_settled("One.\n\n" * 500 + "1. a\n\n2") == ("One.\n\n" * 500, "1. a\n\n2")


@pytest.mark.parametrize("language", ["python", "console", "pycon", "json", "no-such-language", ""])
def test_colouring_never_changes_code(language):
    code = "\n$ ls\n>>> def f(): return '<b>'\t# é\n\nlast"
    assert text_of(nodes(f"```{language}\n{code}\n```")) == code


def test_deep_nesting_is_flattened_and_long_text_refused(server):
    stars = "*" * 5000
    assert text_of(server.http.post("/page/markdown", json={"text": f"{stars}a{stars}"}).json()["settled"]) == "a"
    assert server.http.post("/page/markdown", json={"text": "a" * (LONGEST_MARKDOWN + 1)}).status_code == 400
    assert server.http.post("/page/markdown", content=rb'{"text": "\ud800"}').status_code == 400


def test_only_the_pages_own_files_are_served(server):
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]
    assert server.http.get("/page/static/main.js").headers["content-type"].startswith("text/javascript")
    for name in ("missing.js", "..%2Froutes.py", "..%5Croutes.py", "%00"):
        assert server.http.get(f"/page/static/{name}").status_code == 404
