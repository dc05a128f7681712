"""What the NPU needs of this machine, found without touching the NPU or importing its libraries."""

import importlib.metadata
import importlib.util
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from iron_serve.home import files_version

ROOT = Path("/")
NPU1, NPU2 = "0x1502", "0x17f0"  # PCI devices of AMD's
LEAST_KERNEL, LEAST_FIRMWARE, LEAST_PEANO = (6, 11), (1, 1), (22,)
LEAST_MEMLOCK = 3 * 2**30  # E2B's buffers
CAP_IPC_LOCK = 14
PYXRT_FOLDERS = ("usr/lib/python3/dist-packages", "usr/lib*/python3*/site-packages", "opt/xilinx/xrt/python")

# The pins of the IRON whose source this package was written against.
OUR_PINS = {"mlir_aie": "1.4.5.dev119+g064a172", "llvm-aie": "22.0.0.2026102001+4f5df13d"}

INSTALL_SCRIPT = "run scripts/install-npu.sh, and start the iron-serve that it installs"
INSTALL_DRIVER = (
    "sudo add-apt-repository ppa:amd-team/xrt && sudo apt install amdxdna-dkms libxrt2 libxrt-npu2 libxrt-utils-npu "
    "python3-xrt && sudo reboot"
)
UNLIMIT_MEMLOCK = (
    "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/99-npu.conf, and log in again; "
    "a systemd service needs LimitMEMLOCK=infinity"
)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class System:
    def __init__(self) -> None:
        devices = (path for path in sorted(ROOT.glob("sys/bus/pci/devices/*")) if _text(path / "vendor") == "0x1022")
        self._npus = {_text(path / "device"): path for path in devices}

    @property
    def has_npu(self) -> bool:
        return NPU2 in self._npus

    def findings(self) -> Iterator[Finding]:
        if not self.has_npu:
            yield self._no_npu()
            return
        yield Finding("NPU", "ok", "XDNA 2")
        yield (driver := self._driver())
        if driver.status != "failed":
            yield self._firmware()
            yield self._permissions()
        yield self._memlock()
        yield _pyxrt()
        yield from _toolchain()

    def obstacle(self) -> Finding | None:
        return next((finding for finding in self.findings() if finding.status == "failed"), None)

    def versions(self) -> list[object]:
        """Return what changes with the driver, the firmware or the toolchain."""
        files = [ROOT / "proc/sys/kernel/osrelease", ROOT / "sys/module/amdxdna/srcversion"]
        files += [self._npus[NPU2] / name for name in ("revision", "fw_version")]
        # A checkout of IRON changes without any change of version.
        code = [_origin("pyxrt"), *(sorted(iron.parent.rglob("*.py")) if (iron := _origin("iron")) else ())]
        return [*map(_text, files), *map(_installed, OUR_PINS), files_version(filter(None, code))]

    def lockable_bytes(self) -> float:
        capabilities = re.search(r"CapEff:\s+(\w+)", _text(ROOT / "proc/self/status"))
        limit = re.search(r"Max locked memory\s+(\d+)", _text(ROOT / "proc/self/limits"))
        exempt = capabilities and int(capabilities[1], 16) >> CAP_IPC_LOCK & 1
        return int(limit[1]) if limit and not exempt else math.inf

    def _no_npu(self) -> Finding:
        if NPU1 in self._npus:
            return Finding(
                "NPU", "failed", "this NPU is an XDNA 1, and Gemma's operators need XDNA 2", "use --device cpu"
            )
        if sys.platform != "linux":
            return Finding("NPU", "failed", "IRON drives the NPU only on Linux", "use --device cpu")
        fix = "if this is a Ryzen AI 300 or later, enable the NPU (or IPU) in the BIOS; otherwise use --device cpu"
        return Finding("NPU", "failed", "no Ryzen AI NPU was found", fix)

    def _driver(self) -> Finding:
        kernel = _text(ROOT / "proc/sys/kernel/osrelease")
        if _numbers(kernel) < LEAST_KERNEL:
            fix = "sudo apt install --install-recommends linux-generic-hwe-24.04 && sudo reboot"
            return Finding("driver", "failed", f"the NPU needs Linux 6.11 or later, and this is {kernel}", fix)
        if "amd_iommu=off" in _text(ROOT / "proc/cmdline").split():
            fix = "remove it from /etc/default/grub, then sudo update-grub && sudo reboot"
            return Finding("driver", "failed", "the NPU needs the IOMMU, and Linux was started with amd_iommu=off", fix)
        if self._node() is None:
            return Finding("driver", "failed", "the amdxdna driver is not running the NPU", INSTALL_DRIVER)
        return Finding("driver", "ok", f"amdxdna on Linux {kernel}")

    def _node(self) -> Path | None:
        return next((ROOT / "dev/accel" / path.name for path in self._npus[NPU2].glob("accel/accel*")), None)

    def _firmware(self) -> Finding:
        version = _text(self._npus[NPU2] / "fw_version")
        if not version:
            return Finding("firmware", "warning", "the driver is too old to tell its version", INSTALL_DRIVER)
        if _numbers(version) < LEAST_FIRMWARE:
            return Finding("firmware", "failed", f"the NPU's firmware is {version}, older than 1.1", INSTALL_DRIVER)
        return Finding("firmware", "ok", version)

    def _permissions(self) -> Finding:
        node = self._node()
        assert node is not None
        if not node.exists():
            fix = f"in a container, pass it in: docker run --device {node} --ulimit memlock=-1"
            return Finding("permissions", "failed", f"{node} does not exist here", fix)
        if not os.access(node, os.R_OK | os.W_OK):
            fix = 'sudo usermod -aG render "$USER", and log in again'
            return Finding("permissions", "failed", f"this user may not open {node}", fix)
        return Finding("permissions", "ok", f"{node} can be read and written")

    def _memlock(self) -> Finding:
        if (limit := self.lockable_bytes()) == math.inf:
            return Finding("memlock", "ok", "unlimited")
        detail = f"this user may lock only {limit / 2**20:.0f} MiB, and the NPU's buffers take several GiB"
        return Finding("memlock", "failed" if limit < LEAST_MEMLOCK else "warning", detail, UNLIMIT_MEMLOCK)


def _pyxrt() -> Finding:
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    if _origin("pyxrt"):
        return Finding("pyxrt", "ok", f"for Python {ours}")
    files = (path for folder in PYXRT_FOLDERS for path in ROOT.glob(f"{folder}/pyxrt.cpython-3*.so"))
    built = sorted({f"3.{path.name.split('-')[1][1:]}" for path in files})
    if not built:
        return Finding(
            "pyxrt", "failed", "pyxrt is not installed", f"sudo apt install python3-xrt; then {INSTALL_SCRIPT}"
        )
    cause = "this environment cannot see it" if ours in built else f"this is Python {ours}"
    return Finding("pyxrt", "failed", f"pyxrt is built for Python {' and '.join(built)}, and {cause}", INSTALL_SCRIPT)


def _toolchain() -> Iterator[Finding]:
    iron = _origin("iron")
    if iron is None or not (iron.parent / "operators/flm").is_dir():
        detail = "IRON is not installed" if iron is None else f"{iron.parent} is not an IRON with Gemma's operators"
        yield Finding("IRON", "failed", detail, INSTALL_SCRIPT)
        return
    yield Finding("IRON", "ok", str(iron.parent))
    requirements = _text(iron.parent.parent / "requirements.txt")
    for package, ours in OUR_PINS.items():
        pin = re.search(rf"^{re.sub('[-_]', '[-_]', package)}\s*==\s*v?([^\s;#]+)", requirements, re.MULTILINE)
        yield _pinned(package, _installed(package), pin[1] if pin else None, ours)
    if not any(map(shutil.which, (os.environ.get("CXX") or "c++", "g++", "clang++"))):
        yield Finding("compiler", "failed", "IRON needs a C++ compiler", "sudo apt install build-essential")


def _pinned(package: str, version: str | None, theirs: str | None, ours: str) -> Finding:
    if version is None:
        return Finding(package, "failed", f"{package} is not installed", INSTALL_SCRIPT)
    if theirs and theirs not in (version, version.partition("+")[0]):
        return Finding(package, "failed", f"{package} is {version}, but IRON pins {theirs}", INSTALL_SCRIPT)
    if package == "llvm-aie" and _numbers(version) < LEAST_PEANO:
        return Finding(package, "failed", f"Peano {version} miscompiles Gemma's kernels; 22 does not", INSTALL_SCRIPT)
    if version != ours:
        detail = f"{version}, and iron-serve was written for {ours}"
        return Finding(package, "warning", detail, "if the self-check fails, set IRON_REF for scripts/install-npu.sh")
    return Finding(package, "ok", version)


def _origin(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
