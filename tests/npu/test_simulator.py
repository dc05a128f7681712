import pytest

from iron_serve.operators.npu.catalogue import (
    DecodeLayer,
    DequantBFP,
    DeviceError,
    LMHead,
    PrefillAttention,
    ProjectionGEMM,
    Sample,
)
from iron_serve.operators.npu.interface import LayerCall
from iron_serve.operators.npu.sim.device import Counts, Simulator
from iron_serve.operators.npu.timings import seconds
from iron_serve.weights.npu_geometry import E2B

GLOBAL, SLIDING = DecodeLayer(E2B, False, False), DecodeLayer(E2B, True, False)
FIRST = {"context_len": 0, "max_l": 16}


def buffers_for(npu, operator, **values):
    return [npu.allocate(size) for size in operator.sizes(**values).values()]


def test_neither_side_sees_a_write_before_its_sync():
    npu = Simulator()
    logits, draws, tokens, token = buffers_for(npu, Sample(1024))

    def drawn():
        npu.run(Sample(1024), logits, draws, tokens, token)
        stale = token.host[0]
        token.to_host()
        return stale, token.host[0]

    logits.array(1024)[[7, 200]] = 1, 2
    assert drawn() == (0, 0)
    logits.to_device(0, 2)  # the whole cache line goes
    assert drawn() == (0, 7)
    logits.to_device()
    assert drawn() == (7, 200)


@pytest.mark.parametrize(
    ("operator", "values"),
    [
        (GLOBAL, {"context_len": -1, "max_l": 16}),
        (GLOBAL, {"context_len": 16, "max_l": 16}),
        (GLOBAL, {"context_len": 0, "max_l": 24}),
        (SLIDING, {"context_len": 0, "max_l": 65536}),
        (PrefillAttention(1, True), {"L_begin": 64, "L_end": 128, "max_l": 128}),
        (PrefillAttention(1, False), {"L_begin": 0, "L_end": 256, "max_l": 128}),
        (ProjectionGEMM(128, 256, 64), {}),
        (ProjectionGEMM(256, 128, 64), {}),
        (ProjectionGEMM(256, 256, 32), {}),
        (DequantBFP(256, 64), {}),
        (LMHead(1536, 1000, 30), {}),
    ],
    ids=str,
)
def test_limits(operator, values):
    with pytest.raises(DeviceError, match="needs"):
        operator.sizes(**values)


def test_short_missing_overlapping_and_unaligned_buffers():
    npu, gemm = Simulator(), ProjectionGEMM(256, 256, 64)
    a, b, c = buffers_for(npu, gemm)
    for cause, call in {
        "32768 bytes of C, not 64": lambda: npu.run(gemm, a, b, c.view(0, 64)),
        "the buffers A, B, C": lambda: npu.run(gemm, a, b),
        "overlap": lambda: npu.run(gemm, a, b, a),
        "bytes 32 to 96 are not whole cache lines": lambda: a.view(32, 64),
        "bytes 0 to 32 are not whole cache lines": lambda: a.view(0, 32),
        "not within a buffer": lambda: c.to_host(32768, 64),
    }.items():
        with pytest.raises(DeviceError, match=cause):
            call()


def test_stale_values_past_the_position_are_refused():
    npu = Simulator()
    *others, kv = buffers_for(npu, GLOBAL, **FIRST)
    kv.array(2, 16, 512)[1, 15, 0] = 1
    kv.to_device()
    with pytest.raises(DeviceError, match="zeros"):
        npu.run(GLOBAL, *others, kv, **FIRST)


def test_counts():
    npu = Simulator()
    calls = [LayerCall(layer, tuple(buffers_for(npu, layer, **FIRST))) for layer in (SLIDING, GLOBAL)]
    sample = buffers_for(npu, Sample(1024))
    for position in range(2):
        npu.chain(calls, 16)(position)
        npu.run(Sample(1024), *sample)
    sample[3].to_host()
    layers = 24_477_696 + 28_901_376 + 2 * (9216 + 12288 + 7296)
    assert npu.counts == Counts(4, 6, 4, 2 * (layers + 2072) + 3 * (1024 + 2048), 1, 4)


@pytest.mark.parametrize(
    ("operator", "values", "microseconds"),
    [
        (SLIDING, FIRST, 555),
        (GLOBAL, {"context_len": 700, "max_l": 1024}, 680),
        (DecodeLayer(E2B, True, True), FIRST, 810),
        (DecodeLayer(E2B, False, True), FIRST, 874),
        (LMHead(1536, 262144, 30), {}, 3774),
        (ProjectionGEMM(2048, 2560, 10240), {}, 7674),
        (PrefillAttention(1, False), {"L_begin": 0, "L_end": 128, "max_l": 1024}, 271),
        (PrefillAttention(1, False), {"L_begin": 256, "L_end": 1024, "max_l": 1024}, 5260),
        (PrefillAttention(1, True), {"L_begin": 0, "L_end": 512, "max_l": 1024}, 691),
        (PrefillAttention(1, True), {"L_begin": 512, "L_end": 1024, "max_l": 1024}, 1098),
    ],
    ids=str,
)
def test_the_cost_model_gives_the_published_times(operator, values, microseconds):
    assert seconds(operator, **values) * 1e6 == pytest.approx(microseconds, rel=0.1)
