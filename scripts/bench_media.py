"""Time the first token after a 280-token image and after 30 s of audio, in turns with transformers.

    python -m scripts.bench_media MODEL CONFIG_JSON REFERENCE_PYTHON

MODEL is a Gemma 4 text model, and CONFIG_JSON is Google's config of the same size. REFERENCE_PYTHON has torch,
transformers and pillow. The towers have random weights. Both sides start from the file's bytes, a new file each round.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from iron_serve.engine.model import Model
from iron_serve.engine.runner import Span
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.machine import default_threads
from iron_serve.media.attachment import Attachment
from iron_serve.media.files import TowerFiles
from iron_serve.media.prompt import splice
from iron_serve.media.towers import Towers
from iron_serve.operators.cpu import Device
from iron_serve.weights.locate import locate
from iron_serve.weights.packed import load_weights
from tests.support.tiny_towers import MARKERS, image_file, picture, sound, wav_file

WORDS = 16  # tokens of text after the media
SUFFIXES = {"image": ".jpg", "audio": ".wav"}


def first_token(model: Model, towers: Towers, file: Attachment) -> tuple[dict[str, float], int]:
    """Return the seconds of each stage, and the prompt's length."""
    marks = [time.perf_counter()]
    prompt = [2, MARKERS[f"<|{file.kind}|>"], *range(10, 10 + WORDS)]
    tokens, [media] = splice(prompt, towers.prepare([file]), MARKERS.get)
    marks.append(time.perf_counter())
    encoding, soft = media.encode(), None
    while soft is None:
        try:
            next(encoding)
        except StopIteration as done:
            soft = dict(enumerate(done.value, media.start))
        marks.append(time.perf_counter())
    kv = model.new_kv()
    for start in range(0, len(tokens), model.step_rows):
        part = tokens[start : start + model.step_rows]
        logits = model.forward([Span(kv, start, part, int(start + len(part) == len(tokens)), soft=soft)])
    end = time.perf_counter()
    assert np.isfinite(logits).all()
    stages = {"decode": marks[1] - marks[0], "tower": marks[-1] - marks[1], "text": end - marks[-1]}
    return {"ours": end - marks[0], **stages, "longest slice": max(np.diff(marks[1:]))}, len(tokens)


def race(options: argparse.Namespace, dtype: str, model: Model, towers: Towers, folder: Path) -> None:
    arguments = [options.config, dtype, str(options.threads), str(WORDS), str(folder / "model.safetensors")]
    command = [options.reference_python, str(Path(__file__).with_name("media_reference.py")), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reference:
        assert reference.stdin and reference.stdout and reference.stdout.readline(), "transformers did not start"
        for kind, suffix in SUFFIXES.items():
            times = defaultdict[str, list[float]](list)
            for _ in range(1 + options.rounds):
                seed = int.from_bytes(os.urandom(4))
                data = (
                    wav_file(sound(480_000, seed)) if kind == "audio" else image_file(picture(1344, 1920, seed), "JPEG")
                )
                (path := folder / f"input{suffix}").write_bytes(data)
                ours, length = first_token(model, towers, Attachment(kind, data, path.name))
                print(path, file=reference.stdin, flush=True)
                seconds, their_length = reference.stdout.readline().split()
                assert length == int(their_length)
                for name, value in {dtype: float(seconds), **ours}.items():
                    times[name].append(value)
            medians = {name: statistics.median(values[1:]) for name, values in times.items()}  # the first warms up
            figures = ", ".join(f"{name} {value:.2f} s" for name, value in medians.items())
            print(f"{kind}, {length} tokens: ratio {medians['ours'] / medians[dtype]:.2f}; {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "config", "reference_python":
        parser.add_argument(name)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    options = parser.parse_args()
    weights, device = load_weights(locate(options.model), 8), Device(prepare_kernels(), options.threads)
    model = Model(weights, device, 1024)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["IRON_SERVE_HOME"] = folder  # nobody needs the converted random towers afterwards
        towers = Towers(TowerFiles(Path(folder), weights.config.hidden), device, 8)
        for dtype in options.dtypes:
            race(options, dtype, model, towers, Path(folder))


if __name__ == "__main__":
    main()
