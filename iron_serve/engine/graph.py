"""Gemma 4's forward pass, written once over a device's operators. Llama is the same layer with parts left out."""

import math
from dataclasses import dataclass

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.attention import PagedKv
from iron_serve.operators.cpu import Operators
from iron_serve.weights.packed import Weights


def record_step(ops: Operators, weights: Weights, buffers: Buffers, context: int, rows: int, logit_rows: int) -> None:
    """Record a step over `rows` tokens, of which the first `logit_rows` need logits.

    Positions affect each other only through keys and values. So once the last of those are written, the other rows
    have nothing left to do: on E2B they skip 20 of 35 layers.
    """
    config = weights.config
    last_kv_layer = max(layer.kv_layer for layer in config.layers)
    ops.quantize(buffers.embeddings[:rows])
    for index in range(len(config.layers) if logit_rows else last_kv_layer + 1):
        kv_rows = rows if index <= last_kv_layer else 0
        LayerGraph(ops, weights, buffers, context, index).record(rows if index < last_kv_layer else logit_rows, kv_rows)
    if logit_rows:
        x, logits = buffers.scratch("normalized", logit_rows, config.hidden), buffers.logits[:logit_rows]
        ops.normalize(buffers.hidden.floats[:logit_rows], weights.vectors["output_norm"], config.epsilon, x)
        ops.project(x, weights.matrices["output"], logits)
        if config.soft_cap:
            ops.soft_cap(logits, config.soft_cap)


@dataclass
class LayerGraph:
    ops: Operators
    weights: Weights
    buffers: Buffers
    context: int
    index: int

    def __post_init__(self) -> None:
        self.config = self.weights.config
        self.layer, self.epsilon = self.config.layers[self.index], self.config.epsilon
        self.is_gemma = self.config.family == "gemma4"

    def record(self, rows: int, kv_rows: int) -> None:
        attended = self.attention(rows, kv_rows)
        if not rows:
            return
        scalar = float(self.vector("layer_output_scale")[0]) if self.is_gemma else 1.0
        self.add(attended, "attn_output", "post_attention_norm")
        if width := self.config.per_layer_width:
            self.add(self.mlp(rows), "ffn_down", "post_ffw_norm")
            self.add(self.per_layer_input(rows, width), "proj", "post_norm", scalar)
        else:
            self.add(self.mlp(rows), "ffn_down", "post_ffw_norm", scalar)

    def attention(self, rows: int, kv_rows: int) -> Activations:
        ops, buffers, kind = self.ops, self.buffers, self.layer.kind
        attention, rotation = self.config.attentions[kind], buffers.rotations[kind]
        place = self.config.kv_owners(kind).index(self.layer.kv_layer)
        kv = PagedKv(buffers.positions, buffers.page_tables[kind], place, attention.kv_heads, attention.head_size)
        ones = np.ones(attention.head_size, np.float32)

        x = self.normalized(max(rows, kv_rows), "attn_norm")
        with ops.together():
            q = self.project(x[:rows], "attn_q").floats
            k, v = (self.project(x, name).floats for name in ("attn_k", "attn_v")) if kv_rows else (None, None)
        with ops.together():
            if self.is_gemma:  # normalises its heads, and so does not scale its scores
                ops.prepare_heads(q, self.vector("attn_q_norm"), self.epsilon, rotation)
            else:
                ops.prepare_heads(q, ones / math.sqrt(attention.head_size), None, rotation)
            if k is not None and v is not None:
                epsilon = self.epsilon if self.is_gemma else None
                ops.prepare_heads(k, self.vector("attn_k_norm") if self.is_gemma else ones, epsilon, rotation)
                ops.prepare_heads(v, ones, epsilon, None)
        if k is not None and v is not None:
            ops.append_kv(k, v, kv)
        attended = buffers.scratch("attended", rows, q.shape[1])
        ops.attend(q, kv, attention.window or self.context, buffers.partials[kind], attended)
        return attended

    def mlp(self, rows: int) -> Activations:
        x = self.normalized(rows, "ffn_norm")
        with self.ops.together():
            gate, up = self.project(x, "ffn_gate"), self.project(x, "ffn_up")
        self.ops.gate(gate, up.floats, "gelu" if self.is_gemma else "silu")
        return gate

    def per_layer_input(self, rows: int, width: int) -> Activations:
        """gelu(Wg h) * (table's slice + N(this layer's projection of the embedding / sqrt(H))) / sqrt(2)"""
        ops, buffers = self.ops, self.buffers
        hidden, inputs = buffers.hidden[:rows], buffers.per_layer[self.index, :rows]
        matrix = self.weights.matrices["per_layer_model_proj"].rows(self.index * width, (self.index + 1) * width)
        projected = buffers.scratch("per_layer_model_proj", rows, width).floats
        with ops.together():
            ops.quantize(hidden)
            ops.project(buffers.embeddings[:rows], matrix, projected)
        with ops.together():
            epsilon = self.epsilon * self.config.hidden  # all that the division by sqrt(H) changes under a norm
            ops.add(inputs, projected, self.weights.vectors["per_layer_proj_norm"], epsilon, math.sqrt(0.5))
            gate = self.project(hidden, "inp_gate")
        ops.gate(gate, inputs, "gelu")
        return gate

    def add(self, x: Activations, matrix: str, norm: str, factor: float = 1.0) -> None:
        """Project x back to the hidden state, and add it there."""
        update = self.project(x, matrix).floats
        weight = self.vector(norm) if self.is_gemma else None
        self.ops.add(self.buffers.hidden.floats[: len(update)], update, weight, self.epsilon, factor)

    def normalized(self, rows: int, norm: str) -> Activations:
        out = self.buffers.scratch("normalized", rows, self.config.hidden)
        self.ops.normalize(self.buffers.hidden.floats[:rows], self.vector(norm), self.epsilon, out)
        return out

    def project(self, x: Activations, name: str) -> Activations:
        matrix = self.weights.matrices[f"blk.{self.index}.{name}"]
        out = self.buffers.scratch(name, len(x.floats), matrix.outputs)
        self.ops.project(x, matrix, out.floats)
        return out

    def vector(self, name: str) -> np.ndarray:
        return self.weights.vectors[f"blk.{self.index}.{name}"]
