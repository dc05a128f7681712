from unittest.mock import patch

import pytest

from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from iron_serve.operators.npu.recording import NpuDevice
from iron_serve.operators.npu.sim.device import Simulator
from tests.media.samples import HIDDEN, soft_error
from tests.support.tiny_towers import golden


@pytest.mark.parametrize(("name", "matrices"), [("icon", 2 * 7 + 2), ("speech", 2 * 10 + 3)])
def test_every_projection_runs_on_the_simulated_npu(name, matrices, folder, device):
    npu = Simulator()
    with patch.object(npu, "run", wraps=npu.run) as run:
        error = soft_error(Towers(TowerFiles(folder, HIDDEN), NpuDevice(device, npu), 8), name)
    print(f"{name}, npu-sim: relative L2 {error:.2e}")
    assert len({id(call.args[2]) for call in run.call_args_list}) == matrices
    assert error < 4 * golden()[f"{name} bf16 error"]
