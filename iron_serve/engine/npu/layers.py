"""A model's layers as the NPU holds them."""

from dataclasses import dataclass

import numpy as np

from iron_serve.kernels.panels import Matrix
from iron_serve.operators.npu import packing
from iron_serve.operators.npu.catalogue import DecodeLayer
from iron_serve.operators.npu.interface import Buffer, Npu
from iron_serve.weights.config import ModelConfig
from iron_serve.weights.npu_geometry import PER_LAYER, geometry_of
from iron_serve.weights.packed import Weights


@dataclass(frozen=True)
class Layer:
    operator: DecodeLayer
    matrices: dict[str, Matrix]  # by name within the layer
    vectors: dict[str, np.ndarray]
    proj: Buffer


def operators_of(config: ModelConfig) -> list[DecodeLayer]:
    geometry = geometry_of(config)
    return [
        DecodeLayer(geometry, bool(config.attentions[layer.kind].window), layer.kv_layer != index)
        for index, layer in enumerate(config.layers)
    ]


def upload_layers(npu: Npu, weights: Weights, with_shared: bool) -> list[Layer]:
    """The layers that share KV come last, and a prompt has no use for them."""
    operators = [operator for operator in operators_of(weights.config) if with_shared or not operator.shared]
    return [_upload(npu, weights, index, operator) for index, operator in enumerate(operators)]


def _upload(npu: Npu, weights: Weights, index: int, operator: DecodeLayer) -> Layer:
    prefix, projection = f"blk.{index}.", weights.matrices["per_layer_model_proj"]
    matrices = {name.removeprefix(prefix): m for name, m in weights.matrices.items() if name.startswith(prefix)}
    vectors = {name.removeprefix(prefix): v for name, v in weights.vectors.items() if name.startswith(prefix)}
    matrices["per_layer_model_proj"] = projection.rows(index * PER_LAYER, (index + 1) * PER_LAYER)
    vectors["per_layer_proj_norm"] = weights.vectors["per_layer_proj_norm"]
    return Layer(operator, matrices, vectors, npu.upload(packing.proj(operator, matrices)))
