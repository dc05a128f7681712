"""A fake model that writes what a test tells it to, through the real engine."""

import threading
import time

import numpy as np

SHORTHAND = {
    "«": '<|"|>',
    "»": '<|"|>',
    "[CALL ": "<|tool_call>call:",
    "[END CALL]": "<tool_call|>",
    "[THINK]": "<|channel>thought\n",
    "[END]": "<channel|>",
}


class ScriptedModel:
    """`script(n)` or `script[n]` is a reply's n-th token, or an exception to raise. After a list comes <eos>.

    If `respond` is set, it makes each reply's script from that reply's prompt.
    """

    step_rows, logit_rows, checks_drafts = 32, 8, False

    def __init__(self, vocabulary=512, context=512):
        self.vocabulary, self.context = vocabulary, context
        self.script, self.respond, self.delay = [], None, 0
        self.gate = threading.Event()  # clear it to hold the engine inside a step
        self.gate.set()
        self.prompts, self.steps = [], []

    def new_kv(self):
        return {"tokens": [], "written": 0}

    def forward(self, spans):
        self.steps.append([list(span.tokens) for span in spans])
        assert self.gate.wait(30)
        time.sleep(self.delay)
        rows = []
        for span in spans:
            assert span.start == len(span.kv["tokens"])
            span.kv["tokens"] += span.tokens
            if span.logit_rows:
                if not span.kv["written"]:
                    self.prompts.append(list(span.kv["tokens"]))
                    span.kv["script"] = self.respond(self.prompts[-1]) if self.respond else None
                rows.append(self._logits(span.kv["script"] or self.script, span.kv["written"]))
                span.kv["written"] += 1
        return np.array(rows, np.float32)

    def _logits(self, script, index):
        token = script(index) if callable(script) else [*script, 1][min(index, len(script))]
        if isinstance(token, Exception):
            raise token
        logits = np.full(self.vocabulary, -100.0, np.float32)
        logits[token] = 0
        return logits


def spelt(text):
    """Gemma's byte tokens for a text."""
    return [238 + byte for byte in text.encode()]


def gemma_syntax(text):
    """Spell out the tests' shorthand for Gemma's markers."""
    for short, marker in SHORTHAND.items():
        text = text.replace(short, marker)
    return text
