"""The audio tower: two convolutions that shorten the spectrogram fourfold, then conformer layers."""

import numpy as np

from iron_serve.kernels.launch import aligned
from iron_serve.kernels.rows import UNBOUNDED
from iron_serve.media.graph import EPSILON, Encoding, TowerGraph
from iron_serve.media.mel import log_mel
from iron_serve.media.names import PROJECTIONS

SCORE_CAP = 50.0


class AudioGraph(TowerGraph):
    def encode(self, samples: np.ndarray) -> Encoding:
        hidden = self._shorten(log_mel(samples))
        yield from self.run()
        for layer in self.weights.layers:
            self._feed_forward(hidden, layer, "")
            yield from self.run()
            self._attend(hidden, layer)
            yield from self.run()
            self._convolve(hidden, layer)
            yield from self.run()
            self._feed_forward(hidden, layer, "_1")
            self.ops.prepare_heads(hidden, self.weights.arrays[f"{layer}.ln2"], EPSILON, None)  # a norm, in place
            yield from self.run()
        x = self.scratch("last", *hidden.shape)
        x.floats[:] = hidden
        states = self.product(x, "a.pre_encode.out").floats
        yield from self.run()
        return (yield from self.embed(states + self.weights.arrays["a.pre_encode.bias"], PROJECTIONS["audio"]))

    def _shorten(self, spectrogram: np.ndarray) -> np.ndarray:
        x = spectrogram[..., None]
        for name in "a.conv1d.0", "a.conv1d.1":
            filters, norm = self.weights.matrices[name], self.weights.arrays[f"{name}.norm"]
            out = aligned((-(-len(x) // 2), x.shape[1] // 2, filters.outputs))
            self.ops.downsample(x, filters, norm, EPSILON, out)
            x = out
        flat = self.scratch("flat", len(x), x[0].size)
        self.ops.clip(x, UNBOUNDED, flat)
        return self.product(flat, "a.input_projection").floats

    def _feed_forward(self, hidden: np.ndarray, layer: str, suffix: str) -> None:
        x = self.normalized(hidden, f"{layer}.ffn_norm{suffix}").floats
        update = self.mlp(x, "silu", f"{layer}.ffn_up{suffix}", None, f"{layer}.ffn_down{suffix}")
        self.add(hidden, update, f"{layer}.ffn_post_norm{suffix}")

    def _attend(self, hidden: np.ndarray, layer: str) -> None:
        x, arrays = self.normalized(hidden, f"{layer}.attn_pre_norm").floats, self.weights.arrays
        qkv = self.linear(x, *(f"{layer}.attn_{name}" for name in "qkv"))
        self.ops.prepare_heads(qkv[0], arrays[f"{layer}.per_dim_scale"], None, None)
        self.ops.attend_nearby(qkv, arrays[f"{layer}.attn_k_rel"], SCORE_CAP, x)
        self.add(hidden, self.linear(x, f"{layer}.attn_out")[0], f"{layer}.attn_post_norm")

    def _convolve(self, hidden: np.ndarray, layer: str) -> None:
        x, mixed = self.normalized(hidden, f"{layer}.conv_norm").floats, self.scratch("mixed", *hidden.shape).floats
        self.ops.convolve_gated(self.linear(x, f"{layer}.conv_pw1")[0], self.weights.arrays[f"{layer}.conv_dw"], mixed)
        self.add(hidden, self.activate(self.normalized(mixed, f"{layer}.norm_conv"), "silu", f"{layer}.conv_pw2"), None)
