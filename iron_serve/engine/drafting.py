"""Decide how many guessed tokens a step should check.

Decode waits on memory, so a few more rows cost little. Each row is sampled just as it would have been, and a guess
counts only if it is the token sampled: drafts change when a reply is computed, never what it is.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Protocol

from iron_serve.engine.lookup import Lookup
from iron_serve.engine.sequence import Sequence

ROW_COST = 0.2  # of a one-row step, until it has been measured
ROW_COST_RANGE = (0.04, 0.7)  # the top lets near-certain drafts through, so that the cost goes on being measured
SMOOTHING = 0.1
MARGIN = 1.25  # chances are estimates, and the best-looking ones are too high


class Guesser(Protocol):
    def chances(self) -> Iterator[float]: ...

    def guess(self, count: int) -> list[int]: ...


def by_lookup(sequence: Sequence) -> Guesser:
    return Lookup(sequence.tokens, sequence.limit)


class Drafter:
    def __init__(self, *makers: Callable[[Sequence], Guesser]) -> None:
        self._makers = makers
        self._guessers: dict[Sequence, list[Guesser]] = {}
        self._row_cost = defaultdict[int, float](lambda: ROW_COST)  # by streams: what a row adds, per stream's share
        self._last = (0, 0, 0.0)
        self.drafted = self.accepted = 0

    def draft(self, streams: list[Sequence], room: int) -> dict[Sequence, list[int]]:
        """Add the likeliest guess while it raises the expected tokens by a larger share than it does the time."""
        offers = [self._best_offer(sequence) for sequence in streams]
        heap = [(-next(chances, 0.0), index) for index, (_, chances) in enumerate(offers)]
        heapq.heapify(heap)
        counts, cost, expected = [0] * len(streams), self._row_cost[len(streams)], float(len(streams))
        for rows in range(room):
            chance, index = -heap[0][0], heap[0][1]
            if chance / expected <= MARGIN * cost / (len(streams) + cost * rows):
                break
            counts[index] += 1
            expected += chance
            heapq.heapreplace(heap, (-chance * next(offers[index][1], 0.0), index))
        return {s: guesser.guess(count) for s, (guesser, _), count in zip(streams, offers, counts, strict=True)}

    def record(self, streams: int, drafts: int, accepted: int, seconds: float) -> None:
        """Learn a row's cost from two steps in a row, since the machine's speed and the contexts' lengths drift."""
        self.drafted += drafts
        self.accepted += accepted
        (same, fewer, base), (also, more, longer) = sorted([self._last, (streams, drafts, seconds)])
        self._last = (streams, drafts, seconds)
        if same == also and fewer < more:
            per_row = (longer - base) / (more - fewer)
            cost = per_row * streams / max(base - per_row * fewer, base / (1 + fewer))
            estimate = self._row_cost[streams] + SMOOTHING * (min(max(cost, -1), 1) - self._row_cost[streams])
            self._row_cost[streams] = min(max(estimate, ROW_COST_RANGE[0]), ROW_COST_RANGE[1])

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _best_offer(self, sequence: Sequence) -> tuple[Guesser, Iterator[float]]:
        if sequence not in self._guessers:
            self._guessers[sequence] = [make(sequence) for make in self._makers]
        guesser = max(self._guessers[sequence], key=lambda guesser: next(guesser.chances(), 0.0))
        room = range(sequence.limit - len(sequence.tokens) - 1)
        return guesser, (chance for _, chance in zip(room, guesser.chances(), strict=False))
