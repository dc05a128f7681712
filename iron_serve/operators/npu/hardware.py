"""The real NPU. Every call of IRON, mlir-aie and pyxrt is in this module.

mlir-aie's tensors track dirty ranges, but a runlist bypasses that. So they are never marked dirty here, which leaves
IRON's calls nothing to sync, and every sync is ours, by range, on the tensor's buffer object.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from iron_serve.operators.npu import catalogue
from iron_serve.operators.npu.catalogue import MOST_POSITIONS, MOST_TOP_K, UP_GATE_RUN, DeviceError, Operator
from iron_serve.operators.npu.interface import Buffer, Chain, LayerCall, Npu
from iron_serve.weights.npu_geometry import HEADS, WINDOW

MODULES = ("pyxrt", "aie.utils", "aie.iron.device", "aie.iron.kernels", "iron", "iron.operators", "iron.operators.flm")
START_KERNEL = 3  # the opcode of a run with an instruction stream

# DequantBFP writes only these tiles. Every shape with one configuration shares an image.
GEMM_CONFIGURATION = {"tile_n": 64, "k_tile": 256, "ct_k": 128, "bfp16_b": True, "rounding": "conv_even"}


@contextmanager
def _doing(what: str) -> Iterator[None]:
    """The three libraries raise errors of many types, with no common base."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise DeviceError(f"the NPU could not {what} ({type(error).__name__}: {cause})") from error


class _Buffer(Buffer):
    def __init__(self, tensor: Any, whole: Any, offset: int, directions: tuple[Any, Any]) -> None:
        self.tensor, self.host = tensor, tensor.data
        self._whole, self._offset, self._directions = whole, offset, directions

    def _view(self, start: int, size: int) -> Buffer:
        with _doing("make a view of a buffer"):
            tensor = self.tensor.subview(start, (size,), np.uint8)
        return _Buffer(tensor, self._whole, self._offset + start, self._directions)

    def _sync(self, to_device: bool, start: int, size: int) -> None:
        with _doing("sync a buffer"):
            self._whole.sync(self._directions[to_device], size, self._offset + start)


class Hardware(Npu):
    name, is_hardware = "the NPU", True

    def __init__(self) -> None:
        self._operators: dict[Operator, Any] = {}
        with _doing("load its libraries"):
            modules = [importlib.import_module(name) for name in MODULES]
        self._xrt, self._aie, devices, self._kernels, self._iron, self._general, self._flm = modules
        with _doing("be opened"):
            self._runtime = self._aie.DefaultNPURuntime
            if self._runtime is None:
                raise DeviceError("mlir-aie finds no NPU runtime: `xrt-smi examine` should list the device")
            self._aie.set_current_device(devices.NPU2())
            sync = self._xrt.xclBOSyncDirection
            self._directions = (sync.XCL_BO_SYNC_BO_FROM_DEVICE, sync.XCL_BO_SYNC_BO_TO_DEVICE)

    def allocate(self, size: int) -> Buffer:
        with _doing(f"pin {size / 1e6:.0f} MB; `ulimit -l` and free memory must allow it"):
            return self._buffer(size)

    def reset(self) -> None:
        with _doing("be reset"):
            self._runtime.cleanup()  # drops the hardware contexts; the next call makes its own anew

    def _buffer(self, size: int, **placement: Any) -> _Buffer:
        tensor = self._aie.DEFAULT_TENSOR_CLASS((size,), dtype=np.uint8, **placement)
        buffer = _Buffer(tensor, tensor.buffer_object(), 0, self._directions)
        buffer.to_device()
        return buffer

    def _compile(self, operator: Operator) -> Any:
        if operator not in self._operators:
            with _doing(f"compile {operator}"):
                theirs = self._construct(operator)
                declared = [(buffer.name, buffer.nbytes) for buffer in theirs.resolved().buffers]
                if declared != list(operator.declared().items()):
                    raise DeviceError(
                        f"this IRON declares the buffers of {operator} as {dict(declared)}, "
                        f"but iron-serve is written for {operator.declared()}"
                    )
                theirs.compile()
            self._operators[operator] = theirs
        return self._operators[operator]

    def _construct(self, operator: Operator) -> Any:
        flm = self._flm
        match operator:
            case catalogue.DecodeLayer(geometry):
                record = getattr(self._kernels, f"FLM_GEMMA4_{geometry.name}_DECODE")
                return flm.DecodeLayer(geometry=record, layer_type=operator.layer_type)
            case catalogue.LMHead(dim, vocab, softcap):
                return flm.LMHead(dim=dim, vocab=vocab, softcap=softcap)
            case catalogue.PrefillAttention(kv_heads, sliding):
                heads = {"max_context": MOST_POSITIONS, "num_heads": HEADS, "num_kv_heads": kv_heads}
                return flm.PrefillSlidingAttention(window=WINDOW, **heads) if sliding else flm.PrefillAttention(**heads)
            case catalogue.DequantBFP(inputs, outputs, alternating):
                runs = {"run_out_features": UP_GATE_RUN, "run_period_out_features": 2 * UP_GATE_RUN}
                return flm.DequantBFP(K=inputs, N=outputs, **(runs if alternating else {}))
            case catalogue.ProjectionGEMM(rows, inputs, outputs):
                precision = self._iron.Precision.MEDIUM
                return flm.ProjectionGEMM(M=rows, K=inputs, N=outputs, precision=precision, **GEMM_CONFIGURATION)
            case catalogue.Sample(vocab):
                return self._general.Sample(vocab=vocab, k_max=MOST_TOP_K, steps=1)
        raise TypeError(operator)

    def _run(self, operator: Operator, buffers: Sequence[Any], values: dict[str, int]) -> None:
        theirs = self._compile(operator)
        with _doing(f"run {operator}"):
            theirs(*(buffer.tensor for buffer in buffers), **values)

    def _runlist(self, calls: Sequence[LayerCall], max_l: int) -> Chain:
        return _Runlist(self, calls, max_l).run


class _Runlist:
    """Layers sent in one submission. A token rewrites only the instruction streams: one for each type of layer.

    IRON has no public way to do this, so the self-check tries it against single calls before it is used.
    """

    def __init__(self, npu: Hardware, calls: Sequence[LayerCall], max_l: int) -> None:
        self._npu, self._calls, self._max_l = npu, calls, max_l
        self._kernels: dict[Operator, Any] = {}
        self._streams: dict[Operator, _Buffer] = {}
        self._handle: Any = None

    def run(self, position: int) -> None:
        with _doing("run a token's layers"):
            self._kernels = self._kernels or {
                c.operator: self._npu._compile(c.operator)._image._kernel for c in self._calls
            }
            values = {"context_len": position, "max_l": self._max_l}
            streams = {layer: k._generate_dispatch_insts(values).view(np.uint8) for layer, k in self._kernels.items()}
            evicted = not hasattr(self._handle, "context")
            if evicted or any(len(stream) != len(self._streams[layer]) for layer, stream in streams.items()):
                self._build({layer: len(stream) for layer, stream in streams.items()})
            for layer, stream in streams.items():
                self._streams[layer].fill(stream)
            self._list.execute()
            self._list.wait()  # the driver's watchdog ends a hung job, and this then raises

    def _build(self, lengths: dict[Operator, int]) -> None:
        npu, xrt = self._npu, self._npu._xrt
        if len({str(kernel.xclbin_path) for kernel in self._kernels.values()}) > 1:
            raise DeviceError("the types of layer do not share one image, so they cannot share a runlist")
        handle = npu._runtime.load(next(iter(self._kernels.values())))
        placement = {"flags": xrt.bo.cacheable, "group_id": handle.kernel.group_id(1)}
        streams = {layer: npu._buffer(length, **placement) for layer, length in lengths.items()}
        runlist, runs = xrt.runlist(handle.context), []
        for call in self._calls:
            buffers: list[Any] = [streams[call.operator], *call.buffers]
            stream, *data = (buffer.tensor.buffer_object() for buffer in buffers)
            runs.append(run := xrt.run(handle.kernel))
            for index, argument in enumerate([START_KERNEL, stream, lengths[call.operator], *data]):
                run.set_arg(index, argument)
            runlist.add(run)
        self._list, self._runs, self._streams, self._handle = runlist, runs, streams, handle  # a list owns no run
