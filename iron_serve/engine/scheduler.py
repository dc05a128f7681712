"""Decide which tokens the next step runs. Decode and chunked prefill are one job: close each sequence's gap."""

from dataclasses import dataclass
from itertools import accumulate

from iron_serve.engine.sequence import Sequence

WORTH_SHARING = 16  # tokens
STREAM_GAP = 0.4  # seconds that a prompt's chunk should keep streams waiting
CHUNK_SIZES = 10  # fractions of a full step: each size needs a recording of its own


@dataclass
class Scheduler:
    step_rows: int
    most_running: int
    kv_tokens: int  # how many positions running sequences may hold; at least the context
    seconds_per_row: float = 0  # of prompt, as last measured; it grows with the context

    def running(self, sequences: list[Sequence]) -> int:
        """Given the sequences in order of arrival, return how many of the oldest fit. The others must wait."""
        fitting = sum(total <= self.kv_tokens for total in accumulate(len(s.tokens) for s in sequences))
        return min(fitting, self.most_running)

    def plan(self, sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Return the sequences to run, and how many tokens of each."""
        plan, room = [], self.step_rows
        if self.seconds_per_row and any(sequence.row is not None for sequence in sequences):
            tenths = int(CHUNK_SIZES * STREAM_GAP / self.seconds_per_row / room)
            room = min(room, max(room * tenths // CHUNK_SIZES, room // CHUNK_SIZES + len(sequences)))
        # Smallest gap first: streams get a token at every step, and a short prompt does not wait for a long one.
        for sequence in sorted(sequences, key=lambda sequence: sequence.pending):
            if count := min(sequence.pending, room):
                plan.append((sequence, count))
                room -= count
        return plan

    def record(self, rows: int, seconds: float) -> None:
        if rows > self.most_running:
            self.seconds_per_row = seconds / rows


def follows(sequence: Sequence, leader: Sequence) -> bool:
    """Whether the leader is about to compute tokens that the sequence could then take from the prefix cache."""
    ahead = leader.computed + WORTH_SHARING
    return leader.pending >= WORTH_SHARING and sequence.tokens[:ahead] == leader.tokens[:ahead]
