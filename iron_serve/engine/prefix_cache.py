"""Remember the KV of earlier sequences, in a tree with a page at each node.

Pages are append-only, so a full one is simply shared, and Python counts its references. A hit that ends inside a
page gets a copy to go on writing in.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from iron_serve.engine.kv import PageList
from iron_serve.kernels.attention import PAGE

# A sliding page far behind any likely point of resumption serves only an edit of the middle of a conversation. It
# ages this much faster than the rest, so it goes before other recent conversations do, but after stale ones.
SPARE_AGING = 8


@dataclass(eq=False)
class _Node:
    tokens: tuple[int, ...]  # fewer than a page only in a leaf
    pages: list[np.ndarray | None]  # for each kind of attention; None once a sliding page is evicted
    used: int = 0
    ends_prompt: bool = False  # the next turn often parts ways here, as when the reply's thought is dropped
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0  # bytes
        self._root = _Node((), [])
        self._clock = 0  # in requests

    def clear(self) -> None:
        self._root, self.size = _Node((), []), 0

    def restore(self, tokens: list[int], kv: list[PageList]) -> int:
        """Fill an empty `kv` with the longest usable prefix of the tokens, and return its length."""
        self._clock += 1
        path = [self._root]
        while child := path[-1].children.get(tuple(tokens[(len(path) - 1) * PAGE : len(path) * PAGE])):
            path.append(child)
        for depth in reversed(range(len(path))):
            wanted = tokens[depth * PAGE : (depth + 1) * PAGE]
            matches = [(_common(node.tokens, wanted), node) for node in path[depth].children.values()]
            for common, last in sorted(matches, key=lambda match: -match[0]):
                if common and self._take([*path[1 : depth + 1], last], depth * PAGE + common, kv):
                    return depth * PAGE + common
        return 0

    def _take(self, nodes: list[_Node], length: int, kv: list[PageList]) -> bool:
        """Matching tokens are no hit unless every page that the next position can see is still here."""
        needed = [
            (kind, index) for kind, pages in enumerate(kv) for index in range(pages.first_seen(length), len(nodes))
        ]
        found = [page for kind, index in needed if (page := nodes[index].pages[kind]) is not None]
        if len(found) < len(needed):
            return False
        for (kind, index), page in zip(needed, found, strict=True):
            (kv[kind].adopt if (index + 1) * PAGE <= length else kv[kind].adopt_copy)(index, page)
        for node in nodes:
            node.used = self._clock
        return True

    def store(self, tokens: list[int], kv: list[PageList], prompt_length: int) -> None:
        """Record that `kv` holds these tokens. Its owner may go on appending."""
        node = self._root
        for index in range(-(-len(tokens) // PAGE)):
            pages = [kind.pages.get(index) for kind in kv]
            node = self._child(node, tuple(tokens[index * PAGE : (index + 1) * PAGE]), len(kv))
            node.used = self._clock
            node.ends_prompt |= index == (prompt_length - 1) // PAGE
            for kind, page in enumerate(pages):
                if node.pages[kind] is None and page is not None:
                    node.pages[kind] = page
                    self.size += page.nbytes
        if self.size > self.budget:
            self._evict([pages.window for pages in kv])

    def _child(self, parent: _Node, tokens: tuple[int, ...], kinds: int) -> _Node:
        if tokens not in parent.children:
            node = _Node(tokens, [None] * kinds)
            for shorter in [other for other in parent.children.values() if other.tokens == tokens[: len(other.tokens)]]:
                node.ends_prompt |= shorter.ends_prompt
                self._remove(parent, shorter)
            parent.children[tokens] = node
        return parent.children[tokens]

    def _evict(self, windows: list[int]) -> None:
        """Least recently used first. A node is never older than its children, so leaves go before their parents."""
        candidates: list[tuple[int, int, _Node, _Node, int | None]] = []
        for depth, parent, node, distance in self._survey():
            age = self._clock - node.used + 1
            candidates.append((age, depth, parent, node, None))
            spare = (kind for kind, window in enumerate(windows) if distance * PAGE >= window + PAGE)
            candidates += [(age * SPARE_AGING, -depth, parent, node, kind) for kind in spare]
        for _, _, parent, node, kind in sorted(candidates, key=lambda candidate: candidate[:2], reverse=True):
            if self.size <= self.budget:
                break
            if kind is None:
                self._remove(parent, node)
            else:
                self._drop(node, kind)

    def _survey(self) -> Iterator[tuple[int, _Node, _Node, int]]:
        """Yield each node's depth and parent, and how many pages on a sequence ends, forks or ends its prompt."""
        order = [(1, self._root, child) for child in self._root.children.values()]
        for depth, _, node in order:
            order += [(depth + 1, node, child) for child in node.children.values()]
        distances: dict[_Node, int] = {}
        for depth, parent, node in reversed(order):
            children = list(node.children.values())
            distances[node] = distances[children[0]] + 1 if len(children) == 1 and not node.ends_prompt else 0
            yield depth, parent, node, distances[node]

    def _remove(self, parent: _Node, leaf: _Node) -> None:
        del parent.children[leaf.tokens]
        for kind in range(len(leaf.pages)):
            self._drop(leaf, kind)

    def _drop(self, node: _Node, kind: int) -> None:
        if (page := node.pages[kind]) is not None:
            self.size -= page.nbytes
        node.pages[kind] = None


def _common(ours: tuple[int, ...], theirs: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))
