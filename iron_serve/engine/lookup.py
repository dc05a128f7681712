"""Guess a sequence's next tokens by finding where its ending occurred before."""

from collections.abc import Iterator

import numpy as np

# How often a guess is right, by the length of the match behind it, until the sequence's own record says otherwise.
PRIOR = (0.0, 0.05, 0.12, 0.25, 0.4, 0.55, 0.65, 0.75, 0.85)
PRIOR_WEIGHT, MEMORY = 3, 0.95
LONGEST = len(PRIOR) - 1
LOOK_BACK = 32


class Lookup:
    """Every guess is scored, drafted or not, so acceptance is measured at no cost."""

    def __init__(self, tokens: list[int], limit: int) -> None:
        self._source = tokens  # the sequence's own list, which grows
        self._length = max(0, len(tokens) - LOOK_BACK)
        self._tokens = np.zeros(limit, np.int64)
        self._tokens[: self._length] = tokens[: self._length]
        self._matches = np.zeros(limit + 1, np.int32)  # at i: how far the tokens before i agree with the ending
        self._at = 0
        self._right, self._tried = [0.0] * len(PRIOR), [0.0] * len(PRIOR)
        for token in tokens[self._length :]:
            self._append(token)

    def chances(self) -> Iterator[float]:
        """Yield the chance of each guessed token, given that those before it are right."""
        for token in self._source[self._length :]:
            match = min(self._matches[self._at], LONGEST)
            self._right[match] = self._right[match] * MEMORY + (token == self._tokens[self._at])
            self._tried[match] = self._tried[match] * MEMORY + 1
            self._append(token)
        for at in range(self._at, self._length if self._at else 0):
            if self._tokens[at] < 0:  # stands for part of an image or a recording
                return
            match = min(self._matches[self._at] + at - self._at, LONGEST)
            yield (self._right[match] + PRIOR[match] * PRIOR_WEIGHT) / (self._tried[match] + PRIOR_WEIGHT)

    def guess(self, count: int) -> list[int]:
        return self._source[self._at : self._at + count]

    def _append(self, token: int) -> None:
        length = self._length
        self._matches[1 : length + 1] = (self._matches[:length] + 1) * (self._tokens[:length] == token)
        self._tokens[length] = token
        self._length += 1
        latest_longest = length - int(self._matches[length::-1].argmax())
        self._at = latest_longest if self._matches[latest_longest] else 0
