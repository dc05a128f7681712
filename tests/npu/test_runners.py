"""The NPU's runners against the CPU's, on whole rows of logits."""

import weakref
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from iron_serve.engine.model import Model
from iron_serve.engine.npu.pages import write_row
from iron_serve.engine.npu.runners import HybridModel, NpuModel
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.engine.runner import Span
from iron_serve.engine.sampling import Draw, sample
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.check import Check
from iron_serve.kernels.panels import LAYOUTS, pack
from iron_serve.operators.npu.catalogue import DeviceError
from iron_serve.operators.npu.recording import NpuDevice
from iron_serve.operators.npu.sim.device import SimulatedBuffer
from iron_serve.weights.packed import load_weights
from tests.npu import models
from tests.support.logits import relative_error

CONTEXT = 4096
TOKENS = np.random.default_rng(1).integers(0, models.VOCABULARY, CONTEXT).tolist()


def load(path, npu, device):
    weights, packed, on_npu = load_weights(path, 8), load_weights(path, 8, npu=True), NpuDevice(device, npu)
    cpu = Model(weights, device, CONTEXT, step_rows=CONTEXT)
    return SimpleNamespace(
        weights=weights,
        packed=packed,
        device=on_npu,
        cpu=cpu,
        npu=NpuModel(packed, on_npu, CONTEXT),
        bound=models.tolerance(5, npu.is_hardware),
    )


@pytest.fixture(scope="module")
def e2b(model_file, npu, device):
    return load(model_file("e2b"), npu, device)


@pytest.fixture(scope="module")
def wanted(e2b):
    """The CPU's logits after each of the tokens, which do not depend on how they are chunked."""
    kv = e2b.cpu.new_kv()

    @cache
    def after(length):
        if not kv[1].pages:
            e2b.cpu.forward([Span(kv, 0, TOKENS[:2100], 0)])
        fork = e2b.cpu.new_kv()
        for pages, source in zip(fork, kv, strict=True):
            for index, page in source.pages.items():
                pages.adopt(index, page)
        return run(e2b.cpu, fork, length - 1, length)

    return after


def run(model, kv, start, stop, tokens=TOKENS, **more):
    [result] = model.forward([Span(kv, start, tokens[start:stop], 1, **more)])
    return result if isinstance(result, int) else result.copy()


@pytest.mark.parametrize("length", [1, 2, 127, 129, 513])
def test_prompts(length, e2b, wanted):
    assert relative_error(run(e2b.npu, e2b.npu.new_kv(), 0, length), wanted(length)) < e2b.bound


def test_the_tolerance_would_show_one_wrong_token(e2b, wanted):
    wrong = run(e2b.cpu, e2b.cpu.new_kv(), 0, 20, [7, *TOKENS[1:]])
    assert relative_error(wrong, wanted(20)) > models.tolerance(5)


@pytest.mark.parametrize("edge", [512, 2048], ids=["a ring wrap", "an outgrown slot"])
def test_decode_past(edge, e2b, wanted):
    kv = e2b.npu.new_kv()
    e2b.npu.forward([Span(kv, 0, TOKENS[: edge - 3], 0)])
    for position in range(edge - 3, edge + 4):
        assert relative_error(run(e2b.npu, kv, position, position + 1), wanted(position + 1)) < e2b.bound


def test_chunks_that_start_inside_a_block_and_follow_decoded_tokens(e2b, wanted):
    kv = e2b.npu.new_kv()
    for start, stop in (0, 70), (70, 75), (75, 700), (700, 701), (701, 900):
        assert relative_error(run(e2b.npu, kv, start, stop), wanted(stop)) < e2b.bound


@pytest.mark.parametrize("suffix", [3, 60])
def test_after_a_cache_hit(suffix, e2b, wanted):
    first, second, pages = e2b.npu.new_kv(), e2b.npu.new_kv(), PrefixCache(2**30)
    run(e2b.npu, first, 0, 690)
    for position in range(690, 700):  # rows that only the write-back puts in the pages
        run(e2b.npu, first, position, position + 1)
    pages.store(TOKENS[:700], first, 690)
    assert pages.restore(TOKENS[: 699 + suffix], second) == 700
    assert relative_error(run(e2b.npu, second, 700, 700 + suffix), wanted(700 + suffix)) < e2b.bound


@pytest.mark.parametrize("suffix", [1, 20], ids=["decode", "prefill"])
def test_the_window_ends_exactly(suffix, e2b):
    """One key among 512 is within any tolerance, so this asks only whether the result depends on it."""

    def with_a_loud_row(position):
        kv = e2b.npu.new_kv()
        for pages in kv:
            pages.cover(0, 600)
            for page in pages.pages.values():
                page[:] = 0
        write_row(kv[0], position, np.full((2, 2, 1, 1, 256), [[[[0]]], [[[1000]]]], bfloat16))
        return run(e2b.npu, kv, 600, 600 + suffix)

    unseen, outside, inside = map(with_a_loud_row, (0, 88, 89))
    np.testing.assert_array_equal(outside, unseen)
    assert not np.array_equal(inside, unseen)


def test_a_rewind_leaves_no_trace(e2b):
    kv, other = e2b.npu.new_kv(), [*TOKENS[:40], *TOKENS[100:]]
    run(e2b.npu, kv, 0, 40)
    fresh = run(e2b.npu, kv, 40, 42)
    run(e2b.npu, kv, 40, 46, other)
    np.testing.assert_array_equal(run(e2b.npu, kv, 40, 42), fresh)


def test_a_rewind_and_a_chunk_that_end_where_the_slot_did(e2b, wanted):
    kv = e2b.npu.new_kv()
    run(e2b.npu, kv, 0, 60, TOKENS[100:])
    e2b.npu.forward([Span(kv, 0, TOKENS[:60], 0)])
    assert relative_error(run(e2b.npu, kv, 60, 61), wanted(61)) < e2b.bound


def test_sequences_take_turns_without_copying_kv(e2b, wanted):
    kvs, lengths, npu = [e2b.npu.new_kv(), e2b.npu.new_kv()], [600, 30], e2b.device.npu
    for kv, length in zip(kvs, lengths, strict=True):
        run(e2b.npu, kv, 0, length)
    before = None if npu.is_hardware else replace(npu.counts)
    for step in range(3):
        spans = [Span(kv, n + step, [TOKENS[n + step]], 1) for kv, n in zip(kvs, lengths, strict=True)]
        for logits, length in zip(e2b.npu.forward(spans), lengths, strict=True):
            assert relative_error(logits, wanted(length + step + 1)) < e2b.bound
    if before:
        assert npu.counts.bytes_synced - before.bytes_synced < 6 * 64_000  # one ring is 524,288
        assert npu.counts.dispatches - before.dispatches == 6 * 2  # a runlist and the head


def test_a_finished_sequence_frees_its_slot_at_once(e2b):
    run(e2b.npu, kv := e2b.npu.new_kv(), 0, 40)
    pages = weakref.ref(kv[0])  # slots are keyed weakly by it
    del kv
    assert pages() is None


def test_soft_tokens(e2b):
    soft = dict(zip([*range(5, 30), 39], np.float32(np.random.default_rng(0).normal(size=(26, 1536))), strict=True))
    tokens = [10**9 + i if i in soft else token for i, token in enumerate(TOKENS[:40])]
    got, want = (run(model, model.new_kv(), 0, 40, tokens, soft=soft) for model in (e2b.npu, e2b.cpu))
    assert relative_error(got, want) < e2b.bound


def test_the_npu_and_the_host_draw_the_same_token(e2b):
    logits, tokens = run(e2b.npu, e2b.npu.new_kv(), 0, 1), set()
    for draw in Draw(0, 1, 0), *(Draw(2.5, k, n * 2**50) for k in (3, 128) for n in (0, 3, 7)):
        tokens.add(token := run(e2b.npu, e2b.npu.new_kv(), 0, 1, draw=draw))
        assert token == sample(logits, draw)
    assert len(tokens) > 3
    np.testing.assert_array_equal(run(e2b.npu, e2b.npu.new_kv(), 0, 1, draw=Draw(1, 129, 0)), logits)


def test_weights_that_are_not_resident_give_the_same_logits(e2b):
    lean = NpuModel(e2b.packed, NpuDevice(e2b.device, e2b.device.npu), CONTEXT, resident=False)
    np.testing.assert_array_equal(run(lean, lean.new_kv(), 0, 100), run(e2b.npu, e2b.npu.new_kv(), 0, 100))


def test_hybrid_hands_over_to_the_cpu(e2b, wanted):
    hybrid = HybridModel(e2b.weights, e2b.packed, NpuDevice(e2b.device, e2b.device.npu), CONTEXT)
    long, short = hybrid.new_kv(), hybrid.new_kv()
    *ends, alone = hybrid.forward([Span(long, 0, TOKENS[:600], 2), Span(short, 0, TOKENS[:50], 1)])
    np.testing.assert_array_equal(alone, wanted(50))  # a short prompt never meets the NPU
    assert all(
        0 < relative_error(logits.copy(), want) < e2b.bound
        for logits, want in zip(ends, map(wanted, (599, 600)), strict=True)
    )
    assert hybrid.final_states(3).shape == (3, 1536)
    assert len(hybrid.forward([Span(long, 600, TOKENS[600:800], 0)])) == 0
    assert relative_error(run(hybrid, long, 800, 801), wanted(801)) < e2b.bound


def test_e4b(model_file, npu, device):
    e4b = load(model_file("e4b"), npu, device)
    ours, theirs = e4b.npu.new_kv(), e4b.cpu.new_kv()
    for start, stop in (0, 129), (129, 511), (511, 512), (512, 513), (513, 515):
        assert relative_error(run(e4b.npu, ours, start, stop), run(e4b.cpu, theirs, start, stop)) < e4b.bound


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_matrix_goes_through_the_gemm(layout, npu, device):
    check, inputs = Check(device.isa), 512 if layout.block > 32 else 288
    matrix, x = pack(check.matrix(layout, 80, inputs)), Activations.empty(1300, inputs)
    x.floats[:], outputs = check.normal(1300, inputs), np.zeros((2, 1300, 128), np.float32)
    for where, out in zip((NpuDevice(device, npu), device), outputs, strict=True):
        ops = where.recording()
        ops.quantize(x)
        ops.project(x, matrix, out[:, :96])
        where.run(ops)
    assert 0 < relative_error(*outputs) < 0.02


@pytest.mark.parametrize("span", [(3, 4, 1), (3, 40, 0)], ids=["decode", "prefill"])
def test_values_that_are_not_finite_fail_one_step(span, e2b, wanted, monkeypatch):
    start, stop, logit_rows = span
    kv = e2b.npu.new_kv()
    run(e2b.npu, kv, 0, 3)
    with monkeypatch.context() as patch:
        patch.setattr(
            e2b.packed.tables["token_embd"], "lookup", lambda ids: np.full((len(ids), 1536), np.nan, np.float32)
        )
        with pytest.raises(DeviceError, match="not finite"):
            e2b.npu.forward([Span(kv, start, TOKENS[start:stop], logit_rows, Draw(0, 1, 0))])
    assert relative_error(run(e2b.npu, kv, 3, 4), wanted(4)) < e2b.bound


@pytest.mark.parametrize("missed", ["to_device", "to_host"])
def test_a_missed_sync_would_show(missed, e2b, wanted, monkeypatch):
    if e2b.device.npu.is_hardware:
        pytest.skip("real caches are flushed when they please")
    run(e2b.npu, e2b.npu.new_kv(), 0, 33, TOKENS[100:])  # what the buffers will go on holding
    monkeypatch.setattr(SimulatedBuffer, missed, lambda *_: None)
    assert relative_error(run(e2b.npu, e2b.npu.new_kv(), 0, 33), wanted(33)) > 0.5
