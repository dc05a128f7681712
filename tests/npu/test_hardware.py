"""An owner's first start, on a fake machine with stand-ins for AMD's libraries."""

import logging
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from iron_serve.devices import doctor, self_check, trial
from iron_serve.devices.placement import place_model
from iron_serve.engine.npu.runners import HybridModel, NpuModel
from iron_serve.engine.runner import Span
from iron_serve.errors import StartupError
from iron_serve.home import home
from iron_serve.loading import load_service
from iron_serve.operators.npu import catalogue
from iron_serve.operators.npu.catalogue import DeviceError
from iron_serve.operators.npu.hardware import Hardware
from iron_serve.settings import Settings
from iron_serve.weights.npu_geometry import E2B, E4B
from tests.npu import machine, models, standins
from tests.support.servers import in_thread

IN_SUBPROCESS = trial._in_subprocess


@pytest.fixture
def amd(tmp_path, monkeypatch):
    machine.build(tmp_path, monkeypatch)
    shutil.rmtree(home() / "checks", ignore_errors=True)
    monkeypatch.setattr(trial, "_in_subprocess", trial.run_trial)  # which would not have the stand-ins
    return standins.install(monkeypatch)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("owner") / "m.gguf"
    return Settings(str(models.write_model(path, models.config("e2b", [True, False, True], 1))), context=256, threads=1)


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the golden cases that take longest."""
    monkeypatch.setattr(self_check, "DECODE_CASES", {"e2b_swa": self_check.DECODE_CASES["e2b_swa"]})
    monkeypatch.setattr(self_check, "PREFILL_CASES", {})


def place(settings, **changes):
    return place_model(replace(settings, **changes))


def test_auto_checks_the_npu_once_for_each_firmware_and_takes_it(amd, settings, quick, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    placed = place(settings)
    assert isinstance(placed.model, NpuModel)
    assert (placed.description, placed.device) == ("the NPU", placed.npu)
    compiled, single_calls, runlists = len(amd.compiled), amd.single_calls, amd.runlists
    placed.model.forward([Span(kv := placed.model.new_kv(), 0, list(range(200)), 0)])
    single_calls = amd.single_calls
    placed.model.forward([Span(kv, 200, [5], 1)])
    assert (len(amd.compiled), amd.single_calls, amd.runlists) == (compiled, single_calls + 1, runlists + 1)

    place(settings)
    assert caplog.text.count("checking it") == 1
    (tmp_path / machine.NPU / "fw_version").write_text("1.2.0.0")
    amd.tamper = lambda *_: None  # exact arithmetic is not what the hardware does
    with pytest.raises(StartupError, match=r"--device npu: the NPU failed the case e2b_swa: .* over 0\.03"):
        place(settings, device="npu")


def test_hybrid_needs_no_decode_operator(amd, settings):
    placed = place(settings, device="hybrid")
    assert isinstance(placed.model, HybridModel)
    assert placed.model.checks_drafts
    assert not any(isinstance(op, catalogue.DecodeLayer | catalogue.LMHead) for op in amd.compiled)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_layers_go_one_by_one_if_runlists_fail(fault, amd, settings, quick, monkeypatch):
    amd.reorders_runlists = fault == "wrong"
    if fault == "missing":
        monkeypatch.delattr(sys.modules["pyxrt"], "runlist")
    placed, runlists = place(settings), amd.runlists
    assert "one by one" in placed.description
    placed.model.forward([Span(placed.model.new_kv(), 0, [2], 1)])
    assert amd.runlists == runlists


def test_garbage_from_a_prompt_falls_back_in_one_line(amd, settings, quick, caplog):
    def tamper(operator, arrays, values):
        standins.round_like_the_hardware(operator, arrays, values)
        if isinstance(operator, catalogue.DequantBFP):
            arrays["out"][:] = np.roll(arrays["out"], 9 * 8)

    amd.tamper = tamper
    assert place(settings).description.startswith("the CPU")
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "prefill and decode disagree on layer 0's keys" in warning


@pytest.mark.parametrize(
    ("pyxrt", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "self-check crashed with status -9"),
        ("raise ImportError('libxrt_coreutil.so.2')", "could not load its libraries (ImportError: libxrt_coreutil"),
    ],
)
def test_a_broken_runtime_cannot_take_the_server_down(pyxrt, cause, amd, settings, tmp_path, monkeypatch, caplog):
    (tmp_path / "site/pyxrt.py").write_text(pyxrt)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setattr(trial, "_in_subprocess", IN_SUBPROCESS)
    assert place(settings).description.startswith("the CPU")
    assert cause in caplog.text


def test_a_timeout_fails_its_request_and_the_next_is_served(amd, settings, quick):
    with in_thread(lambda: load_service(replace(settings, device="npu"))) as client:
        asked = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
        before = client.complete([2, 7], **asked).json()
        amd.hung = True
        failed = client.complete([2, 8], **asked)
        assert failed.status_code == 500
        assert "the NPU could not run a token's layers" in failed.text
        assert "ERT_CMD_STATE_TIMEOUT" in failed.text
        assert client.complete([2, 7], **asked).json()["choices"] == before["choices"]


def test_other_declared_buffers_are_refused(amd):
    Hardware().compile([catalogue.DecodeLayer(E4B, True, True), catalogue.PrefillAttention(2, True)])
    amd.declares = {"rope_rms": 7360}
    with pytest.raises(DeviceError, match=r"declares the buffers of DecodeLayer\(E2B, swa\) as .*7360.* for .*7296"):
        Hardware().compile([catalogue.DecodeLayer(E2B, True, False)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"context": 40000}, "stop at 32768"), ({"most_bytes": 2**20}, "ulimit -l"), ({"model": "llama"}, "only Gemma 4")],
)
def test_an_explicit_npu_never_falls_back(change, cause, amd, settings, tiny_folders):
    amd.most_bytes = change.get("most_bytes", amd.most_bytes)
    model = str(tiny_folders.get(change.get("model"), settings.model))
    with pytest.raises(StartupError, match=cause):
        place(settings, device="npu", model=model, context=change.get("context"))


def test_short_of_lockable_memory_the_weights_are_not_kept(amd, settings, quick, tmp_path, monkeypatch):
    (tmp_path / "proc/self/limits").write_text(f"Max locked memory {3 * 2**30} {3 * 2**30} bytes")
    monkeypatch.setattr("iron_serve.devices.placement.WORKING_BYTES", 3 * 2**30)
    assert "dequantises the weights again" in place(settings, device="hybrid").description


def test_the_doctor_checks_and_times_every_operator(amd, monkeypatch):
    monkeypatch.setattr(doctor, "VOCABULARY", 1024)
    monkeypatch.setattr(doctor, "REPEATS", 0)
    findings = list(doctor.examine(Settings(), with_model=False))
    assert {finding.status for finding in findings[1:]} == {"ok"}
    timed = " ".join(finding.detail for finding in findings if finding.name == "timing")
    assert all(kind.__name__ in timed for kind in catalogue.Operator.__subclasses__())
    amd.hung = True
    *_, last = doctor.examine(Settings(), with_model=False)
    assert (last.name, last.status) == ("self-check", "failed")
    assert last.fix
