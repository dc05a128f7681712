import pytest

from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from tests.media.samples import HIDDEN
from tests.support import tiny_towers


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_towers.write_folder(tmp_path_factory.mktemp("towers") / "e2b", shards=3)


@pytest.fixture
def towers(folder, device):
    return Towers(TowerFiles(folder, HIDDEN), device, 16)
