"""Choose a token from logits, as the NPU's Sample operator does, with penalties, top-p and min-p added."""

import hashlib
import math
import secrets
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate

import numpy as np

from iron_serve.kernels.rows import SLICE, sum_exponentials

GREEDY_BELOW = 1e-6  # dividing by less could overflow, and would choose the same
LOWEST = np.finfo(np.float32).min  # so a masked token, at -inf, is never a candidate
SUM_ERROR = 1e-9  # more than a float64 running sum over any vocabulary can be off by


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 or less keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))


@dataclass(frozen=True)
class Logprobs:
    """From the model's own distribution, before any sampling setting."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Draw:
    """Everything that the Sample operator needs to choose a token."""

    temperature: float  # 0 takes the first largest logit
    top_k: int
    uniform: int  # 53 bits


class Sampler:
    """Samples one choice. A draw depends only on the seed, the choice and the position."""

    def __init__(self, settings: Sampling, choice: int, prompt: Sequence[int]) -> None:
        self._settings, self._choice, self._position = settings, choice, len(prompt)
        # A negative id stands for part of an image or a recording.
        self._seen = {token for token in prompt if token >= 0} if settings.repetition_penalty != 1 else set()
        self._generated = Counter[int]()

    def draw(self) -> Draw | None:
        """Return the next draw, if temperature and top-k are all that it takes."""
        s = self._settings
        if self._adjusts:
            return None
        if s.temperature < GREEDY_BELOW:
            return Draw(0, 1, 0)
        return Draw(s.temperature, s.top_k, self._uniform()) if s.top_k > 0 and s.top_p == 1 and not s.min_p else None

    def choose(self, logits: np.ndarray) -> int:
        s = self._settings
        draw = Draw(0 if s.temperature < GREEDY_BELOW else s.temperature, s.top_k, self._uniform())
        return sample(self._adjusted(logits), draw, s.top_p, s.min_p)

    def accept(self, token: int) -> None:
        self._seen.add(token)
        self._generated[token] += 1
        self._position += 1

    @property
    def _adjusts(self) -> bool:
        s = self._settings
        return bool(s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty or s.logit_bias)

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        s = self._settings
        if not self._adjusts:
            return logits
        logits = logits.copy()
        if s.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.int64)
            logits[seen] *= np.where(logits[seen] > 0, 1 / s.repetition_penalty, s.repetition_penalty)
        counts = np.fromiter(self._generated.values(), np.float32)
        logits[np.fromiter(self._generated, np.int64)] -= s.presence_penalty + s.frequency_penalty * counts
        logits[np.fromiter(s.logit_bias, np.int64)] += np.fromiter(s.logit_bias.values(), np.float32)
        return logits

    def _uniform(self) -> int:
        digest = hashlib.blake2b(f"{self._settings.seed} {self._choice} {self._position}".encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> 11


def sample(logits: np.ndarray, draw: Draw, top_p: float = 1, min_p: float = 0) -> int:
    if not draw.temperature:
        _require_finite(logits[best := int(logits.argmax())])  # a NaN counts as the largest
        return best
    ids = largest(logits, draw.top_k) if 0 < draw.top_k < len(logits) else None
    scaled = (logits if ids is None else logits[ids]) / np.float32(draw.temperature)
    _require_finite(peak := scaled.max())
    weights = np.exp(scaled - peak, dtype=np.float64)
    kept = np.flatnonzero(weights >= max(min_p, _nucleus_floor(weights, top_p) if top_p < 1 else 0))
    index = kept[_first_past(weights[kept], draw.uniform)]
    return int(index if ids is None else ids[index])


def _first_past(weights: np.ndarray, uniform: int) -> int:
    """Return where the running sum first passes `uniform / 2**53` of the total. The NPU's sums are exact."""
    running = np.cumsum(weights)
    target = uniform / 2**53 * running[-1]
    early, late = np.searchsorted(running, [target * (1 - SUM_ERROR), target * (1 + SUM_ERROR)], side="right")
    if early == late:
        return int(early)
    exact = list(accumulate(map(Fraction, weights.tolist())))
    return bisect_right(exact, exact[-1] * Fraction(uniform, 2**53))


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """Return the least weight among the fewest tokens that hold `top_p` of the total."""
    total = weights.sum()
    # Tokens under this bound cannot add up to the rest, so the long tail needs no sorting.
    heavy = np.sort(weights[weights >= min(1, total * (1 - top_p) / len(weights))])[::-1]
    return float(heavy[np.searchsorted(np.cumsum(heavy[:-1]), top_p * total)])


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return, in index order, where the values are at least the `count`-th largest."""
    slices = _slices(values)
    peaks = slices.max(axis=1)
    _require_finite(peaks.max())
    # The slices' peaks give a floor that few values pass, and tell which slices hold them.
    floor = max(np.partition(peaks, -count)[-count], LOWEST) if count <= len(peaks) else LOWEST
    tall = np.flatnonzero(peaks >= floor)
    which, places = np.divmod(np.flatnonzero(slices[tall] >= floor), SLICE)
    ids = tall[which] * SLICE + places
    passed, count = values[ids], min(count, len(ids))  # a grammar may leave only a few
    return ids[passed >= np.partition(passed, -count)[-count]]


def logprobs(logits: np.ndarray, token: int, count: int) -> Logprobs:
    padded = _slices(logits).ravel()
    top = sorted(largest(padded, max(count, 1)).tolist(), key=lambda i: -logits[i])
    peak, sums = float(logits[top[0]]), np.empty(len(padded) // SLICE, np.float32)
    sum_exponentials(padded, peak, sums).run()  # in a third of numpy's time
    log_total = peak + math.log(sums.sum())
    return Logprobs(float(logits[token]) - log_total, [(i, float(logits[i]) - log_total) for i in top[:count]])


def _slices(values: np.ndarray) -> np.ndarray:
    if missing := -len(values) % SLICE:
        values = np.pad(values, (0, missing), constant_values=-np.inf)
    return np.ascontiguousarray(values, np.float32).reshape(-1, SLICE)


def _require_finite(peak: float) -> None:
    if not math.isfinite(peak):
        raise FloatingPointError("the model produced logits that are not finite")
