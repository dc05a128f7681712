"""A whole prompt with an image on the simulated NPU against the CPU: tiny towers before five layers of E2B's width."""

import numpy as np

from iron_serve.loading import load_service
from iron_serve.media.names import PROJECTIONS
from iron_serve.settings import Settings
from tests.media.test_over_http import ask, image, part, top
from tests.npu import models
from tests.npu.test_over_http import LOGIT_SPREAD
from tests.support import tiny, tiny_towers
from tests.support.servers import in_thread
from tests.support.tower_files import write_mmproj


def write_model(folder, monkeypatch):
    monkeypatch.setattr(tiny, "CONTROLS", tiny.CONTROLS | dict(enumerate(tiny_towers.MARKERS, 200)))
    monkeypatch.setattr(tiny, "TEMPLATE", tiny_towers.TEMPLATE)
    config = models.config("e2b")

    def widen(tensors):
        narrow = tensors[name := f"{PROJECTIONS['image']}.weight"]
        tensors[name] = np.float32(np.random.default_rng(0).normal(0, narrow.std(), (config.hidden, narrow.shape[1])))

    write_mmproj(folder / "mmproj.gguf", edit=widen)
    return models.write_model(folder / "e2b.gguf", config)


def scores(server, seed):
    content = [image(tiny_towers.image_file(tiny_towers.picture(60, 80, seed)), "medium"), part("What?")]
    return {candidate["token"]: candidate["logprob"] for candidate in top(ask(server, content))}


def distance(ours, theirs):
    """A token that only one list has scores at most the other's last."""
    gaps = [ours.get(t, min(ours.values())) - theirs.get(t, min(theirs.values())) for t in ours | theirs]
    return np.sqrt(np.mean(np.square(gaps)))


def test_npu_sim_agrees_with_cpu_after_an_image(tmp_path, monkeypatch):
    model = write_model(tmp_path, monkeypatch)
    with in_thread(lambda: load_service(Settings(str(model), device="cpu", threads=1))) as cpu:
        want, another = scores(cpu, 0), scores(cpu, 1)
    with in_thread(lambda: load_service(Settings(str(model), device="npu-sim", threads=1))) as npu:
        got = scores(npu, 0)
    model.unlink()
    bound = LOGIT_SPREAD * models.tolerance(
        len(models.SLIDING) + tiny_towers.CONFIG["vision_config"]["num_hidden_layers"]
    )
    print(
        f"npu-sim differs by {distance(got, want):.3f}, of {bound:.3f}; another image by {distance(another, want):.3f}"
    )
    assert distance(got, want) < bound < distance(another, want)
