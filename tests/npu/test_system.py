import json
import os
import subprocess
from pathlib import Path

import pytest

from iron_serve.cli import main
from iron_serve.devices.placement import place_model
from iron_serve.errors import StartupError
from iron_serve.operators.npu.system import System
from iron_serve.settings import Settings
from tests.npu import machine
from tests.npu.machine import NPU, PYXRT, metadata

LOW_MEMLOCK = {"proc/self/limits": "Max locked memory         8388608              8388608              bytes\n"}
NO_IRON = {"site/iron/__init__.py": None}
OTHER_PYXRT = "opt/xilinx/xrt/python/pyxrt.cpython-39-x86_64-linux-gnu.so"


@pytest.mark.parametrize(
    ("changes", "name", "cause", "fix"),
    [
        ({f"{NPU}/device": None}, "NPU", "no Ryzen AI NPU", "BIOS"),
        ({f"{NPU}/vendor": "0x8086"}, "NPU", "no Ryzen AI NPU", "--device cpu"),
        ({f"{NPU}/device": "0x1502"}, "NPU", "XDNA 1", "--device cpu"),
        ({"proc/sys/kernel/osrelease": "6.8.0-51-generic"}, "driver", "6.8.0", "linux-generic-hwe"),
        ({"proc/cmdline": "ro amd_iommu=off"}, "driver", "amd_iommu=off", "update-grub"),
        ({f"{NPU}/accel/accel0/dev": None}, "driver", "amdxdna", "apt install amdxdna-dkms"),
        ({f"{NPU}/fw_version": "1.0.0.63"}, "firmware", "1.0.0.63", "apt install"),
        ({"dev/accel/accel0": None}, "permissions", "does not exist", "--device"),
        (LOW_MEMLOCK, "memlock", "8 MiB", "limits.d"),
        ({"site/pyxrt.py": None, PYXRT: None}, "pyxrt", "not installed", "python3-xrt"),
        ({"site/pyxrt.py": None}, "pyxrt", "cannot see it", "install-npu.sh"),
        ({"site/pyxrt.py": None, PYXRT: None, OTHER_PYXRT: ""}, "pyxrt", "for Python 3.9, and this", "install-npu.sh"),
        (NO_IRON, "IRON", "not installed", "install-npu.sh"),
        ({"site/iron/operators/flm/__init__.py": None}, "IRON", "Gemma's operators", "install-npu.sh"),
        (metadata("mlir_aie", "1.2.0"), "mlir_aie", "is 1.2.0, but IRON pins 1.4.5", "install-npu.sh"),
        (metadata("llvm-aie", "21.0.0") | {"site/requirements.txt": ""}, "llvm-aie", "Peano 21", "install-npu.sh"),
        ({"bin/c++": None}, "compiler", "C++", "build-essential"),
    ],
)
def test_each_failure_comes_with_its_fix(changes, name, cause, fix, tmp_path, monkeypatch):
    machine.build(tmp_path, monkeypatch, changes)
    [failure] = [finding for finding in System().findings() if finding.status != "ok"]
    assert (failure.name, failure.status, System().obstacle()) == (name, "failed", failure)
    assert cause in failure.detail
    assert fix in failure.fix


def test_a_user_outside_the_render_group(tmp_path, monkeypatch):
    machine.build(tmp_path, monkeypatch)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "accel0")  # root may open anything
    assert "usermod -aG render" in System().obstacle().fix


@pytest.mark.parametrize(
    ("changes", "warnings"),
    [
        ({}, []),
        (LOW_MEMLOCK | {"proc/self/status": "CapEff:\t000001ffffffffff\n"}, []),
        ({f"{NPU}/fw_version": None}, ["firmware"]),
        (metadata("mlir_aie", "1.5.0") | {"site/requirements.txt": "mlir-aie == v1.5.0  # newer\n"}, ["mlir_aie"]),
    ],
)
def test_what_does_not_stand_in_the_way(changes, warnings, tmp_path, monkeypatch):
    machine.build(tmp_path, monkeypatch, changes)
    assert System().obstacle() is None
    assert [finding.name for finding in System().findings() if finding.status == "warning"] == warnings


def test_an_npu_without_its_packages_gets_a_warning_that_names_the_script(tmp_path, monkeypatch, tiny_folders, caplog):
    machine.build(tmp_path, monkeypatch, NO_IRON)
    assert place_model(Settings(str(tiny_folders["e2b"]))).npu is None
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "scripts/install-npu.sh" in warning
    for device in "npu", "hybrid":
        with pytest.raises(StartupError, match="IRON is not installed"):  # before any download
            place_model(Settings("gemma4", device=device))


def test_without_an_npu_auto_says_so(tmp_path, monkeypatch, tiny_folders, caplog):
    machine.build(tmp_path, monkeypatch, {f"{NPU}/device": None})
    assert "no Ryzen AI NPU" in place_model(Settings(str(tiny_folders["e2b"]))).description
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_doctor_reports_every_fault_and_fails(flags, tmp_path, monkeypatch, capsys):
    machine.build(tmp_path, monkeypatch, LOW_MEMLOCK | NO_IRON)
    monkeypatch.setattr("sys.argv", ["iron-serve", "doctor", *flags])
    with pytest.raises(SystemExit, match="1"):
        main()
    printed = capsys.readouterr().out
    if flags:
        report = json.loads(printed)
        assert not report["ok"]
        assert [f["name"] for f in report["findings"] if f["status"] == "failed" and f["fix"]] == ["memlock", "IRON"]
    else:
        assert printed.count("To fix it") == 2


def test_the_install_script_stops_without_pyxrt(tmp_path):
    script = Path(__file__).parents[2] / "scripts/install-npu.sh"
    environment = os.environ | {"PYXRT": str(tmp_path / "missing.so")}
    result = subprocess.run([script, tmp_path / "env"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install python3-xrt" in result.stderr
    assert not list(tmp_path.iterdir())
