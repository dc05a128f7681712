from functools import cache

import pytest

from iron_serve.operators.npu.hardware import Hardware
from iron_serve.operators.npu.sim.device import Simulator
from tests.npu import models

NPUS = [pytest.param("npu-sim"), pytest.param("npu", marks=pytest.mark.npu)]


@pytest.fixture(scope="module", params=NPUS)
def npu(request):
    """`pytest -m npu` runs every test that takes this on the real thing."""
    yield (npu := Simulator() if request.param == "npu-sim" else Hardware())
    npu.reset()  # all processes share 16 hardware contexts


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npu")
    yield cache(lambda size: models.write_model(folder / f"{size}.gguf", models.config(size)))
    for path in folder.iterdir():
        path.unlink()
