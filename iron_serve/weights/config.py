"""What a checkpoint says about its model, in one form whatever the file format."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from iron_serve.errors import StartupError

SUPPORTED = "iron-serve runs Gemma 4 E2B and E4B, and Llama-style models"
EXPERTS = "a mixture of experts, such as Gemma 4 26B-A4B,"
KEYS_AS_VALUES = "attention whose values are its keys, as in Gemma 4 12B and 31B,"
BIASES = "a model with biases"


def unsupported(what: str) -> StartupError:
    return StartupError(f"{what} is not supported: {SUPPORTED}")


def _whole_groups(width: int) -> int:
    if width % 32:
        raise ValueError(f"the width {width} is not a multiple of 32")
    return width


Width = Annotated[PositiveInt, AfterValidator(_whole_groups)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Attention(BaseModel, frozen=True, allow_inf_nan=False):
    """A kind of attention: Gemma 4 has a sliding and a full one."""

    head_size: Width
    kv_heads: PositiveInt
    window: PositiveInt | None
    frequencies: tuple[float, ...]  # RoPE's, in radians per position, for each pair of a head


class Layer(BaseModel, frozen=True):
    kind: NonNegativeInt  # an index into ModelConfig.attentions
    mlp_width: Width
    kv_layer: NonNegativeInt  # the layer whose keys and values it reads: itself or a donor


class ModelConfig(BaseModel, frozen=True, allow_inf_nan=False):
    family: Literal["gemma4", "llama"]
    vocabulary: PositiveInt
    hidden: Width
    heads: PositiveInt
    context: PositiveInt
    epsilon: PositiveFloat
    attentions: tuple[Attention, ...]
    layers: tuple[Layer, ...]
    per_layer_width: Width | None = None
    soft_cap: PositiveFloat | None = None

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        for attention in self.attentions:
            if self.heads % attention.kv_heads:
                raise ValueError(f"{self.heads} query heads cannot share {attention.kv_heads} KV heads evenly")
            if 2 * len(attention.frequencies) != attention.head_size:
                raise ValueError(f"RoPE does not cover the head size of {attention.head_size}")
        return self

    def kv_owners(self, kind: int) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.kind == kind and layer.kv_layer == index]

    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        """Tensors that are only indexed, a row for each token."""
        widths = {"token_embd": self.hidden, "per_layer_token_embd": len(self.layers) * (self.per_layer_width or 0)}
        return {name: (self.vocabulary, width) for name, width in widths.items() if width}

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every matrix and vector that the model computes with, under its GGUF name."""
        if self.per_layer_width:
            yield "per_layer_model_proj", (len(self.layers) * self.per_layer_width, self.hidden)
            yield "per_layer_proj_norm", (self.per_layer_width,)
        for index in range(len(self.layers)):
            yield from ((f"blk.{index}.{name}", shape) for name, shape in self._layer_shapes(index).items())
        yield "output_norm", (self.hidden,)
        yield "output", (self.vocabulary, self.hidden)

    def _layer_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        layer, hidden = self.layers[index], self.hidden
        attention, mlp, gemma = self.attentions[layer.kind], layer.mlp_width, self.family == "gemma4"
        size = attention.head_size
        shapes: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "attn_q": (self.heads * size, hidden)}
        if layer.kv_layer == index:
            shapes |= dict.fromkeys(("attn_k", "attn_v"), (attention.kv_heads * size, hidden))
            shapes |= {"attn_k_norm": (size,)} if gemma else {}
        shapes |= {"attn_output": (hidden, self.heads * size), "ffn_norm": (hidden,)}
        shapes |= {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden), "ffn_down": (hidden, mlp)}
        if gemma:
            shapes |= {"attn_q_norm": (size,), "post_attention_norm": (hidden,), "post_ffw_norm": (hidden,)}
            shapes |= {"layer_output_scale": (1,)}
        if width := self.per_layer_width:
            shapes |= {"inp_gate": (width, hidden), "proj": (hidden, width), "post_norm": (hidden,)}
        return shapes


class SamplingDefaults(BaseModel, frozen=True, allow_inf_nan=False):
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: PositiveFloat | None = None


class TextConfig(BaseModel, frozen=True):
    """How the model is prompted, sampled and stopped."""

    template: str | None
    controls: tuple[str, ...]  # the spellings of the tokens that text must never become
    bos_token: str  # as the template spells them
    eos_token: str
    first_id: int | None  # what every prompt starts with, if anything
    stop_ids: frozenset[int]
    sampling: SamplingDefaults


# Published Gemma 4 files declare these in part, or wrongly: config.json omits the stop that ends a run of tool calls.
GEMMA4_TEXT = {
    "bos_token": "<bos>",
    "eos_token": "<eos>",
    "first_id": 2,
    "stop_ids": frozenset({1, 106, 50}),
    "sampling": SamplingDefaults(temperature=1.0, top_k=64, top_p=0.95),
}


def rope_frequencies(base: float, head_size: int) -> np.ndarray:
    if base <= 0:
        raise ValueError(f"RoPE's base must be positive, not {base}")
    return float(base) ** (-np.arange(0, head_size, 2) / head_size)


def stack_layers(
    attentions: Sequence[Attention], mlp_widths: Sequence[int], shared: int
) -> tuple[tuple[Attention, ...], tuple[Layer, ...]]:
    """Return the kinds of attention and the layers. The last `shared` read the last KV of their kind."""
    if not 0 <= shared < len(attentions):
        raise ValueError(f"{shared} of {len(attentions)} layers cannot share KV")
    kinds, donors, layers = tuple(dict.fromkeys(attentions)), {}, []
    for index, (attention, width) in enumerate(zip(attentions, mlp_widths, strict=True)):
        if index < len(attentions) - shared:
            donors[attention] = index
        elif attention not in donors:
            raise ValueError(f"layer {index} shares KV, but no earlier layer of its kind has any")
        layers.append(Layer(kind=kinds.index(attention), mlp_width=width, kv_layer=donors[attention]))
    return kinds, tuple(layers)
