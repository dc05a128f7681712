import numpy as np

from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span


def all_logits(weights, device, tokens, chunk=64):
    model = Model(weights, device, len(tokens), step_rows=chunk, logit_rows=chunk)
    kv, parts = model.new_kv(), [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    return np.concatenate([model.forward([Span(kv, start, part, len(part))]).copy() for start, part in parts])


def relative_error(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
