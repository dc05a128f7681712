"""Read one of Gemma 4's -assistant drafters. It is small enough to convert at each start."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from iron_serve.errors import StartupError
from iron_serve.kernels.panels import pack
from iron_serve.weights.config import Layer, ModelConfig
from iron_serve.weights.hf_config import model_config
from iron_serve.weights.hf_folder import GEMMA4_NAMES, read_json, shard_tensors
from iron_serve.weights.packed import Weights
from iron_serve.weights.quantize import ROUNDED, round_to

OWN_NAMES = {
    "pre_projection": "pre_projection",
    "post_projection": "post_projection",
    "masked_embedding.centroids": "centroids",
}


@dataclass(frozen=True)
class AssistantWeights:
    """The drafter's layers read the target's KV, so they are described as further shared layers of the target."""

    weights: Weights
    first_layer: int
    embedding: np.ndarray  # [vocabulary, hidden]
    clusters: np.ndarray  # [centroids, tokens of each]
    clusters_kept: int


def load_assistant(folder: Path, target: Weights, bits: int) -> AssistantWeights:
    if (
        not (folder / "config.json").is_file()
        or read_json(folder / "config.json").get("model_type") != "gemma4_assistant"
    ):
        raise StartupError(f"--draft must be lookup, none, or a Gemma 4 -assistant model in safetensors, not {folder}")
    try:
        return _load(folder, target, max(bits, 8))
    except (OSError, LookupError, ValueError, TypeError) as error:
        raise StartupError(f"cannot use the drafter in {folder}: {error!r}") from error


def _load(folder: Path, target: Weights, bits: int) -> AssistantWeights:
    settings, file, first = read_json(folder / "config.json"), folder / "model.safetensors", len(target.config.layers)
    own = model_config(settings["text_config"] | {"num_kv_shared_layers": 0})
    if (settings["backbone_hidden_size"], own.vocabulary) != (target.config.hidden, target.config.vocabulary):
        raise ValueError("it was made for a model of another size")
    layers = (*target.config.layers, *(_sharing(layer, own, target.config) for layer in own.layers))
    config = target.config.model_copy(
        update={"layers": layers, "per_layer_width": None} | own.model_dump(include={"hidden", "heads", "epsilon"})
    )
    shapes = {
        name: shape
        for name, shape in config.weight_shapes()
        if name.startswith("blk.") and int(name.split(".")[1]) >= first
    }
    shapes |= {"output_norm": (own.hidden,), "centroids": (settings["num_centroids"], own.hidden)}
    shapes |= {
        "pre_projection": (own.hidden, 2 * target.config.hidden),
        "post_projection": (target.config.hidden, own.hidden),
    }
    tensors, matrices, vectors = shard_tensors(file, GEMMA4_NAMES | OWN_NAMES), {}, {}
    for name, shape in shapes.items():
        parts = name.split(".")
        tensor = tensors[f"blk.{int(parts[1]) - first}.{parts[2]}" if parts[1:] else name]
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tensor.shape}, not {shape}")
        if len(shape) == 1:
            vectors[name] = tensor.whole()
        else:
            matrices[name] = pack(round_to(tensor.whole(), ROUNDED[bits]))
    stored = load_file(file)
    clusters = stored["masked_embedding.token_ordering"].astype(np.int64).reshape(settings["num_centroids"], -1)
    if not np.array_equal(np.sort(clusters, axis=None), np.arange(own.vocabulary)):
        raise ValueError("token_ordering does not list each token once")
    weights = replace(target, config=config, matrices=matrices, vectors=vectors)
    embedding = stored["model.embed_tokens.weight"].reshape(own.vocabulary, own.hidden)
    return AssistantWeights(weights, first, embedding, clusters, settings["centroid_intermediate_top_k"])


def _sharing(layer: Layer, own: ModelConfig, target: ModelConfig) -> Layer:
    kinds = [
        (attention.head_size, attention.kv_heads, attention.window)
        for attention in (*target.attentions, own.attentions[layer.kind])
    ]
    if kinds[-1] not in kinds[:-1]:
        raise ValueError("its attention does not match the model's")
    kind = kinds.index(kinds[-1])
    return Layer(kind=kind, mlp_width=layer.mlp_width, kv_layer=target.kv_owners(kind)[-1])
