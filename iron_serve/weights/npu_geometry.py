"""The two models that the NPU's decode operator is built for. Only their depth and vocabulary are free."""

from dataclasses import dataclass

from iron_serve.errors import StartupError
from iron_serve.weights.config import ModelConfig

HEADS, WINDOW, PER_LAYER, EPSILON = 8, 512, 256, 1e-6
SLIDING_HEAD, GLOBAL_HEAD = 256, 512
VOCABULARY_MULTIPLE = 1024


@dataclass(frozen=True)
class Geometry:
    name: str
    hidden: int
    kv_heads: int
    mlp: int
    shared_mlp: int  # in layers that share another's KV


E2B = Geometry("E2B", 1536, 1, 6144, 12288)
E4B = Geometry("E4B", 2560, 2, 10240, 10240)
GEOMETRIES = {geometry.hidden: geometry for geometry in (E2B, E4B)}


def geometry_of(config: ModelConfig) -> Geometry:
    geometry = GEOMETRIES.get(config.hidden)
    if config.family != "gemma4" or geometry is None:
        raise _refusal(f"is a {config.family} model of width {config.hidden}")
    kinds = {(SLIDING_HEAD, geometry.kv_heads, WINDOW), (GLOBAL_HEAD, geometry.kv_heads, None)}
    fits = {
        "attention": config.heads == HEADS
        and {(a.head_size, a.kv_heads, a.window) for a in config.attentions} == kinds,
        "MLP": all(
            layer.mlp_width == (geometry.mlp if layer.kv_layer == index else geometry.shared_mlp)
            for index, layer in enumerate(config.layers)
        ),
        "per-layer input": config.per_layer_width == PER_LAYER,
        "norm": abs(config.epsilon / EPSILON - 1) < 1e-3,
        "head": config.soft_cap is not None and config.vocabulary % VOCABULARY_MULTIPLE == 0,
    }
    if different := [part for part, same in fits.items() if not same]:
        raise _refusal(f"differs from {geometry.name} in its {' and '.join(different)}")
    return geometry


def _refusal(cause: str) -> StartupError:
    return StartupError(f"the NPU and its q4nx format take only Gemma 4 E2B and E4B, and this one {cause}")
