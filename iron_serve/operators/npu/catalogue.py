"""The operators that run on the NPU: the buffers that each takes, in order, and the values that it refuses.

The runtime checks no sizes, and a short buffer is read or written out of bounds. So every call is checked here.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from iron_serve.weights.npu_geometry import GLOBAL_HEAD, HEADS, PER_LAYER, SLIDING_HEAD, WINDOW, Geometry

MOST_POSITIONS = 32768
ATTENTION_ROWS, DECODE_ROWS = 128, 16  # cache rows that the operators read at a time
GEMM_M, GEMM_K, GEMM_N = 256, 256, 64  # what each dimension must be a multiple of
UP_GATE_RUN = 512  # up and gate alternate in runs of this many outputs
MOST_TOP_K = 128


class DeviceError(Exception):
    """The NPU, its driver or its toolchain refused or failed a call."""


def require(holds: bool, operator: object, rule: str) -> None:
    if not holds:
        raise DeviceError(f"{operator} needs {rule}")


def require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise DeviceError("the NPU produced values that are not finite")


def q4nx_bytes(weights: int) -> int:
    return weights * 5 // 8


def bfp_bytes(weights: int) -> int:
    return weights * 9 // 8


class Operator:
    def sizes(self, **values: int) -> dict[str, int]:
        """Return the bytes of each buffer that a call with these values touches, or refuse the call."""
        raise NotImplementedError

    def declared(self) -> dict[str, int]:
        """Return the buffers as IRON declares them."""
        return self.sizes()

    @property
    def image(self) -> object:
        """Operators with equal images share a hardware context. Going from one to another reconfigures the NPU."""
        return self


@dataclass(frozen=True)
class DecodeLayer(Operator):
    geometry: Geometry
    sliding: bool
    shared: bool  # it reads another layer's KV

    def __str__(self) -> str:
        return f"DecodeLayer({self.geometry.name}, {self.layer_type})"

    @property
    def layer_type(self) -> str:
        return ("swa" if self.sliding else "global") + ("_skip" if self.shared else "")

    @property
    def head_size(self) -> int:
        return SLIDING_HEAD if self.sliding else GLOBAL_HEAD

    @property
    def mlp(self) -> int:
        return self.geometry.shared_mlp if self.shared else self.geometry.mlp

    @cached_property
    def proj(self) -> dict[str, slice]:
        """Where each matrix lies in `proj`, in bytes."""
        hidden, head = self.geometry.hidden, q4nx_bytes(self.geometry.hidden * self.head_size)
        own = {} if self.shared else dict.fromkeys(("attn_k", "attn_v"), self.geometry.kv_heads * head)
        mlp = {"up_gate": 2 * q4nx_bytes(hidden * self.mlp), "ffn_down": q4nx_bytes(hidden * self.mlp)}
        dense = dict.fromkeys(("per_layer_model_proj", "inp_gate", "proj"), 2 * hidden * PER_LAYER)
        return _in_turn({"attn_q": HEADS * head, **own, "attn_output": HEADS * head, **mlp, **dense})

    @cached_property
    def rope_rms(self) -> dict[str, slice]:
        """Where each vector lies in `rope_rms`, in elements. The rotation and the slice change with every token."""
        heads = dict.fromkeys(("rotation", "attn_q_norm", "attn_k_norm"), self.head_size)
        per_layer = dict.fromkeys(("slice", "per_layer_proj_norm"), PER_LAYER)
        return _in_turn({**heads, **per_layer, "post_norm": self.geometry.hidden, "layer_output_scale": 1})

    def cache_rows(self, max_l: int) -> int:
        return WINDOW if self.sliding else max_l

    def sizes(self, **values: int) -> dict[str, int]:
        position, max_l, hidden = values["context_len"], values["max_l"], self.geometry.hidden
        require(0 < max_l <= MOST_POSITIONS and not max_l % DECODE_ROWS, self, "a max_l of 16 to 32768, in steps of 16")
        require(position >= 0 and (self.sliding or position < max_l), self, "a position within its cache")
        return {
            "x": 2 * 3 * hidden,
            "proj": self.proj["proj"].stop,
            "rms": 2 * 4 * hidden,
            "rope_rms": 2 * (3 * GLOBAL_HEAD + 2 * PER_LAYER + hidden + 64),
            "kv": 2 * 2 * self.cache_rows(max_l) * self.geometry.kv_heads * self.head_size,
        }

    def declared(self) -> dict[str, int]:
        """Each buffer is declared at its largest, over all types of layer."""
        each = [DecodeLayer(self.geometry, False, shared) for shared in (False, True)]
        sizes = [layer.sizes(context_len=0, max_l=MOST_POSITIONS) for layer in each]
        return {name: max(size[name] for size in sizes) for name in sizes[0]}

    @property
    def image(self) -> object:
        return self.geometry


@dataclass(frozen=True)
class LMHead(Operator):
    dim: int
    vocab: int
    softcap: float

    def sizes(self, **values: int) -> dict[str, int]:
        require(not self.dim % 256 and not self.vocab % 1024, self, "multiples of 256 and 1024")
        return {"y": 2 * self.vocab, "w": q4nx_bytes(self.vocab * self.dim), "x": 2 * 2 * self.dim}


@dataclass(frozen=True)
class PrefillAttention(Operator):
    kv_heads: int
    sliding: bool

    @property
    def head_size(self) -> int:
        return SLIDING_HEAD if self.sliding else GLOBAL_HEAD

    def sizes(self, **values: int) -> dict[str, int]:
        begin, end, max_l = values["L_begin"], values["L_end"], values["max_l"]
        require(not begin % ATTENTION_ROWS and not end % ATTENTION_ROWS, self, "bounds that are multiples of 128")
        require(0 <= begin < end <= max_l <= MOST_POSITIONS, self, "rows within a cache of at most 32768")
        queries = 2 * (end - begin) * HEADS * self.head_size
        return {"o": queries, "q": queries, "kv": 2 * 2 * max_l * self.kv_heads * self.head_size}

    def declared(self) -> dict[str, int]:
        return self.sizes(L_begin=0, L_end=MOST_POSITIONS, max_l=MOST_POSITIONS)


@dataclass(frozen=True)
class DequantBFP(Operator):
    inputs: int
    outputs: int
    alternating: bool = False  # it takes every other run of UP_GATE_RUN outputs

    def sizes(self, **values: int) -> dict[str, int]:
        step = UP_GATE_RUN if self.alternating else GEMM_N
        require(not self.inputs % 512 and not self.outputs % step, self, f"multiples of 512 and {step}")
        spanned = 2 * self.outputs - UP_GATE_RUN if self.alternating else self.outputs
        return {"qw": q4nx_bytes(self.inputs * spanned), "out": bfp_bytes(self.inputs * self.outputs)}

    @property
    def image(self) -> object:
        return DequantBFP


@dataclass(frozen=True)
class ProjectionGEMM(Operator):
    rows: int
    inputs: int
    outputs: int

    def sizes(self, **values: int) -> dict[str, int]:
        rows, inputs, outputs = self.rows, self.inputs, self.outputs
        require(not (rows % GEMM_M or inputs % GEMM_K or outputs % GEMM_N), self, "multiples of 256, 256 and 64")
        return {"A": 2 * rows * inputs, "B": bfp_bytes(inputs * outputs), "C": 2 * rows * outputs}

    @property
    def image(self) -> object:
        return ProjectionGEMM


@dataclass(frozen=True)
class Sample(Operator):
    vocab: int

    def sizes(self, **values: int) -> dict[str, int]:
        return {"logits": 2 * self.vocab, "draws": 16, "tokens": 4, "token": 4}


def _in_turn(sizes: dict[str, int]) -> dict[str, slice]:
    ends = accumulate(sizes.values())
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
