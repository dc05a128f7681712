import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from iron_serve.errors import StartupError
from iron_serve.home import cached_folder


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setenv("IRON_SERVE_HOME", str(tmp_path))

    def fill(folder):
        fill.count += 1
        time.sleep(0.02)
        (folder / "data").write_text("right")

    fill.count = 0
    return fill


def test_built_once_even_by_several_starts(build):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cached_folder("a/b", "1", build), range(4)))
    assert (len(folders), build.count) == (1, 1)
    cached_folder("a/b", "2", build)
    assert build.count == 2


@pytest.mark.parametrize(
    ("file", "content"),
    [("data", "wrong"), ("data", ""), ("data", None), ("manifest.json", "{"), ("manifest.json", None)],
)
def test_damage_is_repaired(build, file, content):
    path = cached_folder("a", "1", build) / file
    path.unlink() if content is None else path.write_text(content)
    assert (cached_folder("a", "1", build) / "data").read_text() == "right"
    assert build.count == 2


def test_a_full_disk_leaves_nothing(build, tmp_path):
    def fail(folder):
        build(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StartupError, match="No space left"):
        cached_folder("a", "1", fail)
    assert not list(tmp_path.rglob("data"))


def test_a_killed_build_is_not_trusted(build, tmp_path):
    (tmp_path / "a.partial").mkdir()
    (tmp_path / "a.partial" / "half").write_text("")
    assert sorted(path.name for path in cached_folder("a", "1", build).iterdir()) == ["data", "manifest.json"]
