"""The prompt layers' matrices in ProjectionGEMM's format, made on the NPU from the weights that decode reads."""

from collections.abc import Sequence
from functools import partial

from iron_serve.engine.npu.layers import Layer
from iron_serve.operators.npu.catalogue import UP_GATE_RUN, DecodeLayer, DequantBFP, bfp_bytes, q4nx_bytes
from iron_serve.operators.npu.interface import Buffer, Npu
from iron_serve.operators.npu.recording import NpuDevice, Operand
from iron_serve.weights.npu_geometry import HEADS


def dequantisations(layer: DecodeLayer) -> list[tuple[DequantBFP, int, tuple[str, ...]]]:
    """Return each call that a layer takes, where in `proj` it starts, and the matrices that it makes."""
    hidden, mlp, starts = layer.geometry.hidden, layer.mlp, {name: part.start for name, part in layer.proj.items()}
    heads, alternating = HEADS + 2 * layer.geometry.kv_heads, DequantBFP(hidden, mlp, alternating=True)
    return [
        (DequantBFP(hidden, heads * layer.head_size), starts["attn_q"], ("attn_q", "attn_k", "attn_v")),
        (DequantBFP(HEADS * layer.head_size, hidden), starts["attn_output"], ("attn_output",)),
        (alternating, starts["up_gate"], ("ffn_up",)),
        (alternating, starts["up_gate"] + q4nx_bytes(UP_GATE_RUN * hidden), ("ffn_gate",)),
        (DequantBFP(mlp, hidden), starts["ffn_down"], ("ffn_down",)),
    ]


def dequantised_bytes(layer: DecodeLayer) -> int:
    return sum(operator.sizes()["out"] for operator, _, _ in dequantisations(layer))


def register_layers(device: NpuDevice, layers: Sequence[Layer], resident: bool) -> None:
    """If they are not resident, the layers take turns in one buffer, and are made again for every chunk."""
    sizes = [dequantised_bytes(layer.operator) for layer in layers]
    shared = None if resident else _Store(device.npu, max(sizes))
    for layer, size in zip(layers, sizes, strict=True):
        store, start = shared or _Store(device.npu, size), 0
        for name in (name for _, _, names in dequantisations(layer.operator) for name in names):
            matrix = layer.matrices[name]
            buffer = store.buffer.view(start, bfp_bytes(matrix.inputs * matrix.outputs))
            device.register(Operand(matrix, buffer, partial(store.hold, layer) if shared else None))
            start += len(buffer)
        if resident:
            store.hold(layer)


class _Store:
    def __init__(self, npu: Npu, size: int) -> None:
        self._npu = npu
        self._held: Layer | None = None
        self.buffer: Buffer = npu.allocate(size)

    def hold(self, layer: Layer) -> None:
        if self._held is layer:
            return
        self._held, start = None, 0  # a call may fail halfway
        for operator, source, _ in dequantisations(layer.operator):
            sizes = operator.sizes()
            self._npu.run(operator, layer.proj.view(source, sizes["qw"]), self.buffer.view(start, sizes["out"]))
            start += sizes["out"]
        self._held = layer
