"""Decide which tokens the next step runs. Decode and chunked prefill are one job: close each sequence's gap."""

from dataclasses import dataclass
from itertools import accumulate

from iron_serve.engine.sequence import Sequence


@dataclass(frozen=True)
class Scheduler:
    step_rows: int
    most_running: int
    kv_tokens: int  # how many positions may be cached at once; at least the context

    def plan(self, sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Given the sequences in order of arrival, return those to run and how many tokens of each.

        The oldest that fit are running. A later one that they have crowded out loses its cache, and waits.
        """
        fitting = sum(total <= self.kv_tokens for total in accumulate(len(s.tokens) for s in sequences))
        running = min(fitting, self.most_running)
        for sequence in sequences[running:]:
            sequence.release()
        plan, room = [], self.step_rows
        # Smallest gap first: streams get a token at every step, and a short prompt does not wait for a long one.
        for sequence in sorted(sequences[:running], key=lambda sequence: sequence.pending):
            if count := min(sequence.pending, room):
                plan.append((sequence, count))
                room -= count
        return plan
