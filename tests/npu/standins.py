"""Stand-ins for IRON, mlir-aie and pyxrt, with their published signatures, buffer declarations and refusals.

They compute with the simulator's arithmetic. For a golden DecodeLayer case they return what AMD's emulation of the
hardware did, so that they pass a self-check that exact arithmetic would not.
"""

import enum
import math
import sys
from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.operators.npu import catalogue
from iron_serve.operators.npu.golden import cases, inputs
from iron_serve.operators.npu.sim.arithmetic import compute
from iron_serve.weights.npu_geometry import E2B, E4B

LAYER_TYPES = ("swa", "global", "swa_skip", "global_skip")
LAYER_ELEMENTS = {E2B: (4608, 22_806_528, 6144, 3648, 33_554_432), E4B: (7680, 34_734_080, 10240, 4672, 67_108_864)}
Direction = enum.Enum("Direction", "XCL_BO_SYNC_BO_TO_DEVICE XCL_BO_SYNC_BO_FROM_DEVICE")
Precision = enum.Enum("Precision", "MEDIUM HIGH HIGHEST")
state = SimpleNamespace()


class HostRuntimeError(Exception):
    pass


class Bo:
    host_only, cacheable = "host_only", "cacheable"

    def __init__(self, host, device, placement):
        self.host, self.device, self.placement = host, device, placement

    def sync(self, direction, size, offset, /):
        assert type(size) is type(offset) is int
        assert 0 <= offset < offset + size <= len(self.host)
        source, target = (self.host, self.device)[:: 1 if Direction(direction).name.endswith("TO_DEVICE") else -1]
        target[offset : offset + size] = source[offset : offset + size]


class Tensor:
    def __init__(self, shape_or_data, dtype=np.uint32, device="npu", flags=Bo.host_only, group_id=0):
        assert type(shape_or_data) is tuple
        size = math.prod(shape_or_data) * np.dtype(dtype).itemsize
        if size > state.most_bytes:
            raise RuntimeError("mmap failed (err=11): Resource temporarily unavailable")
        self._bo = Bo(np.zeros(size, np.uint8), np.zeros(size, np.uint8), (flags, group_id))
        self.data = self._bo.host.view(dtype).reshape(shape_or_data)

    def subview(self, byte_offset, shape, dtype=None):
        stop, view = byte_offset + math.prod(shape) * np.dtype(dtype).itemsize, object.__new__(Tensor)
        if byte_offset % 64 or (stop % 64 and stop != self.data.nbytes) or stop > self.data.nbytes:
            raise ValueError("a sub-view must be aligned to the coherence granule")
        view._bo = Bo(self._bo.host[byte_offset:stop], self._bo.device[byte_offset:stop], self._bo.placement)
        view.data = view._bo.host.view(dtype).reshape(shape)
        return view

    def buffer_object(self):
        return self._bo


class Operator:
    values = ()

    def _declare(self, ours, **sizes):
        assert state.device == "NPU2"
        sizes |= {name: size for name, size in state.declares.items() if name in sizes}
        self._ours, self._image = ours, None
        self.buffers = [SimpleNamespace(name=name, nbytes=size) for name, size in sizes.items()]

    def resolved(self, dev=None):
        return self

    def compile(self):
        state.compiled.append(self._ours)
        kernel = SimpleNamespace(xclbin_path=str(self._ours.image), _generate_dispatch_insts=self._stream)
        self._image = SimpleNamespace(_kernel=kernel)

    def __call__(self, *tensors, **values):
        if len(tensors) != len(self.buffers) or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("one device tensor per declared buffer")
        if set(values) != set(self.values) or not all(type(value) is int for value in values.values()):
            raise HostRuntimeError("dispatch scalar mismatch")
        state.single_calls += 1
        _execute(self._ours, [tensor.buffer_object() for tensor in tensors], values)

    def _stream(self, dispatch_scalars):
        """Its length changes with the position, as a real one's may."""
        layer, position = self._ours, dispatch_scalars["context_len"]
        words = [layer.geometry == E4B, layer.sliding, layer.shared, position, dispatch_scalars["max_l"]]
        return np.array(words + [0] * (position // 16), np.uint32)


class DecodeLayer(Operator):
    values = ("context_len", "max_l")

    def __init__(self, *, geometry, layer_type):
        assert layer_type in LAYER_TYPES
        sizes = zip(("x", "proj", "rms", "rope_rms", "kv"), LAYER_ELEMENTS[geometry], strict=True)
        layer = catalogue.DecodeLayer(geometry, "swa" in layer_type, "skip" in layer_type)
        self._declare(layer, **{name: 2 * elements for name, elements in sizes})


class LMHead(Operator):
    def __init__(self, *, dim, vocab, softcap):
        self._declare(catalogue.LMHead(dim, vocab, softcap), y=2 * vocab, w=vocab * dim * 5 // 8, x=4 * dim)


class PrefillAttention(Operator):
    values, head = ("L_begin", "L_end", "max_l"), 512

    def __init__(self, *, max_context, num_heads, num_kv_heads):
        rows, ours = 2 * max_context * self.head, catalogue.PrefillAttention(num_kv_heads, self.head == 256)
        self._declare(ours, o=rows * num_heads, q=rows * num_heads, kv=2 * rows * num_kv_heads)


class PrefillSlidingAttention(PrefillAttention):
    head = 256

    def __init__(self, *, max_context, num_heads, num_kv_heads, window=512):
        assert window == 512
        super().__init__(max_context=max_context, num_heads=num_heads, num_kv_heads=num_kv_heads)


class DequantBFP(Operator):
    def __init__(self, *, K, N, run_out_features=None, run_period_out_features=None):
        assert (run_out_features, run_period_out_features) in ((None, None), (512, 1024))
        spanned = 2 * N - 512 if run_out_features else N
        self._declare(catalogue.DequantBFP(K, N, bool(run_out_features)), qw=5 * K * spanned // 8, out=9 * K * N // 8)


class ProjectionGEMM(Operator):
    def __init__(
        self, *, M, K, N, precision,
        epilogue="none", tile_n=None, k_tile=None, ct_k=None, rounding="conv_even", bfp16_b=False,
    ):  # fmt: skip
        assert (precision, epilogue, rounding, bfp16_b) == (Precision.MEDIUM, "none", "conv_even", True)
        assert (tile_n, k_tile, ct_k) == (64, 256, 128)
        self._declare(catalogue.ProjectionGEMM(M, K, N), A=2 * M * K, B=9 * K * N // 8, C=2 * M * N)


class Sample(Operator):
    def __init__(self, *, vocab, k_max=64, steps=1):
        assert k_max == 128  # what the arithmetic clamps to
        self._declare(catalogue.Sample(vocab), logits=2 * vocab, draws=16 * steps, tokens=4 * steps, token=4)


class Runtime:
    def load(self, npu_kernel, **kwargs):
        kernel = SimpleNamespace(group_id=lambda argument: 100 + argument, context=state.context)
        state.handles.append(SimpleNamespace(kernel=kernel, context=state.context))
        return state.handles[-1]

    def cleanup(self):
        for handle in state.handles:
            vars(handle).clear()
        state.context, state.hung = object(), False


class Run:
    def __init__(self, kernel, /):
        self.kernel, self.arguments = kernel, {}

    def set_arg(self, index, value, /):
        assert type(value) is (int if index in (0, 2) else Bo)
        self.arguments[index] = value


class Runlist:
    def __init__(self, hwctx):
        self._context, self._runs, self._started = hwctx, [], False

    def add(self, run):
        assert run.kernel.context is self._context
        self._runs.append(run)

    def execute(self):
        assert self._context is state.context
        self._started = True

    def wait(self):
        assert self._started
        self._started, state.runlists = False, state.runlists + 1
        for run in self._runs[:: -1 if state.reorders_runlists else 1]:
            opcode, stream, length, *buffers = (run.arguments[index] for index in range(8))
            e4b, sliding, shared, position, max_l = stream.device.view(np.uint32)[:5].tolist()
            assert (opcode, stream.placement, length) == (3, (Bo.cacheable, 101), 4 * (5 + position // 16))
            layer = catalogue.DecodeLayer(E4B if e4b else E2B, bool(sliding), bool(shared))
            _execute(layer, buffers, {"context_len": position, "max_l": max_l})


def _execute(operator, buffers, values):
    if state.hung:
        raise HostRuntimeError("Kernel returned ert_cmd_state.ERT_CMD_STATE_TIMEOUT")
    arrays = {
        name: bo.device[:size] for bo, (name, size) in zip(buffers, operator.sizes(**values).items(), strict=True)
    }
    compute(operator, *arrays.values(), **values)
    state.tamper(operator, arrays, values)


def round_like_the_hardware(operator, arrays, values):
    for name, case in inputs.LAYER_CASES.items() if isinstance(operator, catalogue.DecodeLayer) else ():
        called = inputs.LayerCase(operator.geometry.hidden, case.kv_heads, case.mlp, operator.layer_type, **values)
        if called == case:
            arrays["x"].view(bfloat16)[: case.hidden] = cases.expected(f"{name}.device.x")
            cache = arrays["kv"].view(bfloat16).reshape(2, -1, case.kv_heads, operator.head_size)
            for side, part in enumerate("" if operator.shared else "kv"):
                cache[side, case.context_len % cache.shape[1]] = cases.expected(f"{name}.device.{part}")


def install(monkeypatch):
    """Return the state, through which a test can make them misbehave."""
    vars(state).update(device=None, context=object(), handles=[], compiled=[], single_calls=0, runlists=0)
    vars(state).update(hung=False, reorders_runlists=False, declares={}, most_bytes=math.inf)
    state.tamper = round_like_the_hardware
    flm = (DecodeLayer, LMHead, PrefillAttention, PrefillSlidingAttention, DequantBFP, ProjectionGEMM)
    modules = {
        "pyxrt": {"bo": Bo, "run": Run, "runlist": Runlist, "xclBOSyncDirection": Direction},
        "aie.utils": {
            "DEFAULT_TENSOR_CLASS": Tensor,
            "DefaultNPURuntime": Runtime(),
            "set_current_device": lambda device: setattr(state, "device", device),
        },
        "aie.iron.device": {"NPU2": lambda: "NPU2"},
        "aie.iron.kernels": {"FLM_GEMMA4_E2B_DECODE": E2B, "FLM_GEMMA4_E4B_DECODE": E4B},
        "iron": {"Precision": Precision},
        "iron.operators": {"Sample": Sample},
        "iron.operators.flm": {operator.__name__: operator for operator in flm},
    }
    for name, members in modules.items():
        module = type(sys)(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    return state
