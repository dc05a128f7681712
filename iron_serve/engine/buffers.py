"""The arrays that a step works in. They are allocated once, so a recorded step can be run again on new contents."""

import numpy as np

from iron_serve.kernels.activations import Activations, Scratch
from iron_serve.kernels.attention import partials_for
from iron_serve.kernels.launch import aligned
from iron_serve.kernels.panels import PANEL
from iron_serve.weights.config import ModelConfig


class Buffers:
    def __init__(self, config: ModelConfig, rows: int, logit_rows: int, context: int) -> None:
        self.scratch = Scratch(rows)

        # Inputs. What is a list has an entry for each kind of attention.
        self.positions = np.zeros(rows, np.int64)
        self.page_tables = [np.zeros(rows, np.int64) for _ in config.attentions]
        self.rotations = [aligned((rows, attention.head_size)) for attention in config.attentions]
        self.embeddings = Activations.empty(rows, config.hidden)
        self.hidden = Activations.empty(rows, config.hidden)
        self.per_layer = aligned((len(config.layers), rows, config.per_layer_width or 0))

        self.partials = [partials_for(rows, config.heads, kind.head_size, context) for kind in config.attentions]
        self.logits = aligned((logit_rows, -(-config.vocabulary // PANEL) * PANEL))
