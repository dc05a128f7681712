"""A fake Ryzen AI machine: its /sys, /proc and /dev, and the files of its Python packages."""

import sys

from iron_serve.operators.npu.system import OUR_PINS

NPU = "sys/bus/pci/devices/0000:c5:00.1"
PYXRT = f"usr/lib/python3/dist-packages/pyxrt.cpython-3{sys.version_info.minor}-x86_64-linux-gnu.so"


def metadata(package, version):
    return {f"site/{package.replace('-', '_')}-0.dist-info/METADATA": f"Name: {package}\nVersion: {version}\n"}


HEALTHY = {
    "sys/bus/pci/devices/0000:00:00.0/vendor": "0x1022\n",
    "sys/bus/pci/devices/0000:00:00.0/device": "0x1507\n",
    f"{NPU}/vendor": "0x1022\n",
    f"{NPU}/device": "0x17f0\n",
    f"{NPU}/fw_version": "1.1.2.65\n",
    f"{NPU}/accel/accel0/dev": "261:0\n",
    "dev/accel/accel0": "",
    "proc/sys/kernel/osrelease": "6.17.0-8-generic\n",
    "proc/cmdline": "ro quiet splash\n",
    "proc/self/status": "CapEff:\t0000000000000000\n",
    "proc/self/limits": "Max locked memory         unlimited            unlimited            bytes\n",
    "bin/c++": "",
    PYXRT: "",
    "site/pyxrt.py": "",
    "site/iron/__init__.py": "",
    "site/iron/operators/flm/__init__.py": "",
    "site/requirements.txt": "numpy\n" + "".join(f"{package}=={version}\n" for package, version in OUR_PINS.items()),
    **metadata("mlir_aie", OUR_PINS["mlir_aie"]),
    **metadata("llvm-aie", OUR_PINS["llvm-aie"]),
}


def build(root, monkeypatch, changes=None):
    """A change to None leaves a file out."""
    for name, text in (HEALTHY | (changes or {})).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(0o755)
    monkeypatch.setattr("iron_serve.operators.npu.system.ROOT", root)
    monkeypatch.setenv("PATH", str(root / "bin"))
    # Any real XRT or IRON must stay out of sight.
    monkeypatch.setattr("iron_serve.operators.npu.system._origin", lambda module: _find(root, module))
    monkeypatch.syspath_prepend(root / "site")


def _find(root, module):
    return next(
        (path for path in (root / f"site/{module}.py", root / f"site/{module}/__init__.py") if path.exists()), None
    )
