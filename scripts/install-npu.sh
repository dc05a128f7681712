#!/usr/bin/env bash
# Build an environment for the NPU: pyxrt's own Python, IRON with its pinned mlir-aie and Peano, and iron-serve.
#
#   scripts/install-npu.sh [FOLDER]      (default: ~/.local/share/iron-serve-npu)
#
# IRON_REF chooses IRON's branch or commit, IRON_URL its repository, and PYXRT the pyxrt module to use.
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
folder=$(realpath -m "${1:-${XDG_DATA_HOME:-$HOME/.local/share}/iron-serve-npu}")

fail() {
    echo "install-npu.sh: $*" >&2
    exit 1
}

shopt -s nullglob
found=(/usr/lib/python3/dist-packages/pyxrt.cpython-3*.so /usr/lib*/python3*/site-packages/pyxrt.cpython-3*.so
    /opt/xilinx/xrt/python/pyxrt.cpython-3*.so)
pyxrt=${PYXRT:-${found[0]:-}}
[[ -f $pyxrt && $pyxrt =~ cpython-3([0-9]+) ]] ||
    fail "pyxrt was not found. Install the driver as docs/npu.md says, then: sudo apt install python3-xrt"
minor=${BASH_REMATCH[1]}
((minor >= 12)) || fail "pyxrt is built for Python 3.$minor, and iron-serve needs 3.12 or later"
python=/usr/bin/python3.$minor
[ -x "$python" ] || python=python3.$minor
"$python" -c "import ensurepip" 2>/dev/null || fail "pyxrt needs Python 3.$minor: sudo apt install python3.$minor-venv"
for tool in git c++; do
    command -v $tool >/dev/null || fail "$tool is missing: sudo apt install git build-essential"
done

"$python" -m venv "$folder"
# Only pyxrt is linked in. The system's other packages could shadow the pinned ones.
ln -sf "$(realpath "$pyxrt")" "$folder/lib/python3.$minor/site-packages/$(basename "$pyxrt")"
"$folder/bin/python" -c "import pyxrt" ||
    fail "pyxrt cannot be loaded. If XRT is in /opt/xilinx, first run: source /opt/xilinx/xrt/setup.sh"

[ -d "$folder/IRON" ] || git init -q "$folder/IRON"
cd "$folder/IRON"
git fetch -q --depth 1 "${IRON_URL:-https://github.com/amd/IRON}" "${IRON_REF:-HEAD}"
git checkout -q FETCH_HEAD
[ -d iron/operators/flm/layer ] || fail "this IRON has no Gemma 4 operators. Set IRON_REF to a branch or commit that has"

# One resolution, so that a clash between IRON's pins and ours stops here and is named.
"$folder/bin/pip" install -r requirements.txt -e . "$project" ||
    fail "pip could not install IRON's pins beside iron-serve's: see its message above"
"$folder/bin/pip" check || fail "the installed packages disagree about versions: see above"

echo "Installed. Checking the machine, the pins and the NPU:"
"$folder/bin/iron-serve" doctor
echo "To serve: $folder/bin/iron-serve"
