"""Guess tokens with Gemma 4's own drafter, which reads the target's KV and has no cache or prefill of its own."""

import math
from collections.abc import Callable, Iterator
from itertools import islice, repeat

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.graph import LayerGraph
from iron_serve.engine.inputs import Inputs
from iron_serve.engine.kv import PageList
from iron_serve.engine.sampling import largest
from iron_serve.engine.sequence import Sequence
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.launch import aligned
from iron_serve.kernels.panels import PANEL
from iron_serve.operators.cpu import Device, Operators
from iron_serve.weights.assistant import AssistantWeights

MOST_DRAFTS = 6  # Google's default
PRIOR, PRIOR_WEIGHT, MEMORY = 0.6, 2, 0.98


class Assistant:
    def __init__(
        self, assistant: AssistantWeights, device: Device, context: int, final_states: Callable[[int], np.ndarray]
    ) -> None:
        self._assistant, self._device, self.final_states = assistant, device, final_states
        weights, config = assistant.weights, assistant.weights.config
        self._buffers = buffers = Buffers(config, 1, 0, context)
        self._inputs = Inputs(weights)
        self._input = Activations.empty(1, weights.matrices["pre_projection"].inputs)
        self._embedding, self._state = np.split(self._input.floats, 2, axis=1)
        self._output = Activations.empty(1, config.hidden)
        self._cluster_scores = aligned((1, -(-len(assistant.clusters) // PANEL) * PANEL))

        self._step = ops = Operators(device)
        ops.quantize(self._input)
        ops.project(self._input, weights.matrices["pre_projection"], buffers.hidden.floats)
        for index in range(assistant.first_layer, len(config.layers)):
            LayerGraph(ops, weights, buffers, context, index).record(1, 0)
        ops.normalize(buffers.hidden.floats, weights.vectors["output_norm"], config.epsilon, self._output)
        ops.project(self._output, weights.matrices["post_projection"], self._state)  # the next step's input
        ops.project(self._output, weights.matrices["centroids"], self._cluster_scores)

    def steps(
        self, kv: list[PageList], position: int, token: int, state: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each guess after the token at `position`, which is not in `kv` yet, and its candidates' logits."""
        assistant, buffers = self._assistant, self._buffers
        buffers.positions[0], self._state[0] = position - 1, state
        for kind, pages in enumerate(kv):
            buffers.page_tables[kind][0] = pages.table.ctypes.data
            buffers.rotations[kind][:] = self._inputs.rotation(kind, position)
        while True:
            self._embedding[:] = assistant.weights.tables["token_embd"].lookup(np.array([token])) * math.sqrt(
                len(state)
            )
            self._device.run(self._step)
            scores = self._cluster_scores[0, : len(assistant.clusters)]
            candidates = assistant.clusters[largest(scores, assistant.clusters_kept)].ravel()
            # einsum, since a BLAS would wake threads of its own to compete with ours.
            logits = np.einsum("ij,j->i", assistant.embedding[candidates].astype(np.float32), self._output.floats[0])
            token = int(candidates[logits.argmax()])
            yield token, logits


class AssistantGuesser:
    def __init__(self, assistant: Assistant, sequence: Sequence) -> None:
        self._assistant, self._sequence = assistant, sequence
        self._right = self._tried = 0.0
        self._at, self._guess = 0, list[int]()

    def chances(self) -> Iterator[float]:
        """The record fades at every step, so a drafter that has been failing gets another try now and then."""
        tokens = self._sequence.tokens
        if self._at < len(tokens):
            hits = [guess == token for guess, token in zip(self._guess, tokens[self._at :], strict=False)]
            self._right, self._tried = self._right * MEMORY + sum(hits), self._tried * MEMORY + len(hits)
            self._at, self._guess = len(tokens), []
        return repeat((self._right + PRIOR * PRIOR_WEIGHT) / (self._tried + PRIOR_WEIGHT), MOST_DRAFTS)

    def guess(self, count: int) -> list[int]:
        sequence = self._sequence
        assert sequence.row is not None
        state = self._assistant.final_states(sequence.row + 1)[-1]
        steps = self._assistant.steps(sequence.kv, sequence.computed, sequence.tokens[-1], state)
        self._guess = [token for token, _ in islice(steps, count)]
        return self._guess
