"""Drive an engine without a server."""

import queue

import numpy as np

from iron_serve.engine.kv import PageList
from iron_serve.engine.sampling import Sampler, Sampling
from iron_serve.engine.sequence import Sequence, Token
from iron_serve.kernels.attention import PAGE


def sequence_for(prompt, count=12, choice=0, top_logprobs=3, stop_ids=(), media=(), **sampling):
    """Its reports gather in its `box`."""
    box, sampler = queue.SimpleQueue(), Sampler(Sampling(**{"seed": 5} | sampling), choice, prompt)
    sequence = Sequence(
        list(prompt), len(prompt) + count, frozenset(stop_ids), sampler, top_logprobs, box.put, media=media
    )
    sequence.box = box
    return sequence


def reports_of(sequence):
    reports = [sequence.box.get(timeout=60)]
    while isinstance(reports[-1], Token) and not reports[-1].finish:
        reports.append(sequence.box.get(timeout=60))
    return reports


def generate(engine, prompts, count=12, **options):
    """Return every report about each prompt's reply, and close the engine."""
    sequences = [sequence_for(prompt, count, **options) for prompt in prompts]
    engine.submit(sequences)
    replies = [reports_of(sequence) for sequence in sequences]
    engine.close()
    return replies


class HashModel:
    """A quick stand-in with real pages, which checks that every position it can see holds its own sequence's prefix."""

    vocabulary, context, step_rows, logit_rows, checks_drafts = 4, 8192, 100, 8, True
    window, page_bytes = 200, 8 * PAGE

    def __init__(self):
        self.rows = 0

    def new_kv(self):
        return [PageList(self.page_bytes // 2, window, self.context) for window in (self.window, self.context)]

    def forward(self, spans):
        logits = []
        for span in spans:
            self.rows += len(span.tokens)
            for pages in span.kv:
                pages.cover(span.start, span.start + len(span.tokens))
            sliding, full = ({i: page.view(np.int64) for i, page in pages.pages.items()} for pages in span.kv)
            for position, token in enumerate(span.tokens, span.start):
                before = int(full[(position - 1) // PAGE][(position - 1) % PAGE]) if position else 0
                for pages in sliding, full:
                    pages[position // PAGE][position % PAGE] = hash((before, token, position in span.soft)) % 2**40
            for stop in range(span.start + len(span.tokens) - span.logit_rows + 1, span.start + len(span.tokens) + 1):
                seen = self._read(sliding, max(0, stop - self.window), stop) + self._read(full, 0, stop)
                logits.append(np.random.default_rng(seen).standard_normal(self.vocabulary, np.float32))
        return logits

    def _read(self, pages, start, stop):
        rows = np.concatenate([pages[index] for index in range(start // PAGE, (stop - 1) // PAGE + 1)])
        return int(rows[start % PAGE :][: stop - start].sum())
