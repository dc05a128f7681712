"""What the towers' tensors are called. Our name for each is GGUF's; the pairs are Hugging Face's and FastFlowLM's."""

from typing import NamedTuple

from iron_serve.media.attachment import Kind

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Names(NamedTuple):
    hugging_face: str
    fastflow: str


def _weight(ours: str, hugging_face: str, fastflow: str) -> dict[str, Names]:
    return {f"{ours}.weight": Names(f"{hugging_face}.weight", f"{fastflow}.weight")}


def _clipped(ours: str, hugging_face: str, fastflow: str, fastflow_bounds: str | None = None) -> dict[str, Names]:
    stem = fastflow_bounds or f"{fastflow}."
    bounds = {f"{ours}.{bound}": Names(f"{hugging_face}.{bound}", stem + bound) for bound in BOUNDS}
    return _weight(ours, f"{hugging_face}.linear", fastflow) | bounds


def _joined(*tables: dict[str, Names]) -> dict[str, Names]:
    return {ours: names for table in tables for ours, names in table.items()}


def _in_layers(ours: str, hugging_face: str, fastflow: str, *tables: dict[str, Names]) -> dict[str, Names]:
    return {
        f"{ours}.blk.{{}}.{name}": Names(f"{hugging_face}.layers.{{}}.{hf}", f"{fastflow}.{{}}.{flm}")
        for name, (hf, flm) in _joined(*tables).items()
    }


def _feed_forward(suffix: str, module: str) -> dict[str, Names]:
    return _joined(
        _weight(f"ffn_norm{suffix}", f"{module}.pre_layer_norm", f"ffn_norm{suffix}"),
        _clipped(f"ffn_up{suffix}", f"{module}.ffw_layer_1", f"ffn.up_proj{suffix}"),
        _clipped(f"ffn_down{suffix}", f"{module}.ffw_layer_2", f"ffn.down_proj{suffix}"),
        _weight(f"ffn_post_norm{suffix}", f"{module}.post_layer_norm", f"ffn_post_norm{suffix}"),
    )


_POSITIONS, _SUBSAMPLE = "patch_embedder.position_embedding_table", "audio_tower.subsample_conv_projection"

# Less the leading "model.", and with {} for a layer's number.
NAMES = _joined(
    _weight("v.patch_embd", "vision_tower.patch_embedder.input_proj", "vision.patch_embd"),
    {"v.position_embd.weight": Names(f"vision_tower.{_POSITIONS}", f"vision.{_POSITIONS}")},
    _in_layers(
        *("v", "vision_tower.encoder", "vision"),
        _weight("ln1", "input_layernorm", "norm1"),
        *(_clipped(f"attn_{x}", f"self_attn.{x}_proj", f"vision_attn.{x}_proj", f"vision_attn.{x}_") for x in "qkv"),
        *(_weight(f"attn_{x}_norm", f"self_attn.{x}_norm", f"vision_attn.{x}_norm") for x in "qk"),
        _clipped("attn_out", "self_attn.o_proj", "vision_attn.out_proj", "attn_out_"),
        _weight("attn_post_norm", "post_attention_layernorm", "post_attn_norm"),
        _weight("ln2", "pre_feedforward_layernorm", "norm2"),
        *(_clipped(f"ffn_{x}", f"mlp.{x}_proj", f"ffn.{x}_proj", f"ffn.{x}_") for x in ("gate", "up", "down")),
        _weight("ffn_post_norm", "post_feedforward_layernorm", "ffn_post_norm"),
    ),
    _weight("mm.input_projection", "embed_vision.embedding_projection", "vision.embedding_projection"),
    *(_weight(f"a.conv1d.{i}", f"{_SUBSAMPLE}.layer{i}.conv", f"audio.subsample.conv_layer{i}") for i in "01"),
    *(
        _weight(f"a.conv1d.{i}.norm", f"{_SUBSAMPLE}.layer{i}.norm", f"audio.subsample.conv_layer{i}.norm")
        for i in "01"
    ),
    _weight("a.input_projection", f"{_SUBSAMPLE}.input_proj_linear", "audio.encode_input_projection"),
    _in_layers(
        *("a", "audio_tower", "audio"),
        _feed_forward("", "feed_forward1"),
        _weight("attn_pre_norm", "norm_pre_attn", "attn_pre_norm"),
        *(_clipped(f"attn_{x}", f"self_attn.{x}_proj", f"attn_{x}_proj") for x in "qkv"),
        {"attn_k_rel.weight": Names("self_attn.relative_k_proj.weight", "attn_k_proj.rel_weight")},
        {"per_dim_scale.weight": Names("self_attn.per_dim_scale", "pre_dim_scale.weight")},  # "pre" is their spelling
        _clipped("attn_out", "self_attn.post", "attn_out_proj"),
        _weight("attn_post_norm", "norm_post_attn", "attn_post_norm"),
        _weight("conv_norm", "lconv1d.pre_layer_norm", "conv_norm"),  # not the one that Hugging Face calls conv_norm
        _clipped("conv_pw1", "lconv1d.linear_start", "conv_pw_1"),
        _weight("conv_dw", "lconv1d.depthwise_conv1d", "conv_dw"),
        _weight("norm_conv", "lconv1d.conv_norm", "norm_conv"),
        _clipped("conv_pw2", "lconv1d.linear_end", "conv_pw_2"),
        _feed_forward("_1", "feed_forward2"),
        _weight("ln2", "norm_out", "ln2"),
    ),
    _weight("a.pre_encode.out", "audio_tower.output_proj", "audio.pre_encoder"),
    {"a.pre_encode.out.bias": Names("audio_tower.output_proj.bias", "audio.pre_encoder.bias")},
    _weight("mm.a.input_projection", "embed_audio.embedding_projection", "audio.embedding_projection"),
)

# Each tower's last matrix, which gives the text model's embeddings.
PROJECTIONS: dict[Kind, str] = {"image": "mm.input_projection", "audio": "mm.a.input_projection"}


def names_of(ours: str) -> Names:
    prefix, in_layer, rest = ours.partition(".blk.")
    layer, _, name = rest.partition(".")
    return Names(*(theirs.format(layer) for theirs in NAMES[f"{prefix}.blk.{{}}.{name}" if in_layer else ours]))
