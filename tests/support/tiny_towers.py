"""The tiny E2B with small random towers, and media for it. scripts/make_media_golden.py runs transformers on both."""

import io
import json
import wave
from functools import cache

import numpy as np
from PIL import Image

from tests.support import tiny
from tests.support.scripted import spelt

GOLDEN = tiny.GOLDEN / "towers.npz"
MARKERS = dict(
    zip(("<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"), range(500, 506), strict=True)
)
CONFIG = {
    "model_type": "gemma4",
    "text_config": tiny.CONFIGS["e2b"],
    "vision_config": {
        "model_type": "gemma4_vision",
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "use_clipped_linears": True,
    },
    "audio_config": {
        "model_type": "gemma4_audio",
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "output_proj_dims": 160,
        "use_clipped_linears": True,
    },
    "image_token_id": MARKERS["<|image|>"],
    "audio_token_id": MARKERS["<|audio|>"],
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{% if 'image' in part.type %}<|image|>{% elif 'audio' in part.type %}<|audio|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<turn|>\n{% endfor %}<|turn>model{{ '\\n' }}"
)

# Each is one user message: words, and the names of files. The golden file has the logits that follow it.
IMAGES = {"photo": (480, 640, "auto", 280), "icon": (90, 50, "low", 70)}  # height, width, detail, its budget
SOUNDS = {"speech": 53_000}  # samples
PROMPTS = {
    "image": ["photo", "What?"],
    "audio": ["Hear:", "speech"],
    "both": ["icon", "and", "speech", "photo", "Why?"],
}
LAST_ROWS = 8  # of each prompt, whose logits are kept
KEPT = slice(None, None, 7)  # of the soft tokens and spectrogram frames
KEPT_PATCHES = slice(None, None, 61)


def picture(height, width, seed=0):
    """Broad waves and fine noise, so that both the order of patches and the resampling filter show."""
    random, (y, x) = np.random.RandomState(seed), np.mgrid[:height, :width, :3][:2]
    waves = np.sin(x / width * random.uniform(4, 20, 3) + 1) * np.cos(y / height * random.uniform(4, 20, 3))
    return (128 + 100 * waves + random.randint(-25, 25, waves.shape)).astype(np.uint8)


def sound(count, seed=0):
    """Return int16 samples at 16 kHz: a rising tone that swells and fades, over hiss."""
    t = np.arange(count) / 16000
    tone = np.sin(2 * np.pi * (200 + 500 * (t % 4)) * (t % 4)) * np.sin(5 * t) ** 2
    return (12000 * tone + np.random.RandomState(seed).normal(0, 300, count)).astype(np.int16)


def image_file(image, kind="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def wav_file(samples, rate=16000):
    """`samples` is [count] or [count, channels]."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples[0].size, samples.itemsize, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


@cache
def file(name):
    return image_file(picture(*IMAGES[name][:2])) if name in IMAGES else wav_file(sound(SOUNDS[name]))


def prompt_tokens(name):
    """Return what TEMPLATE and the tokenizer make of a prompt, with one placeholder for each file."""

    placeholders = dict.fromkeys(IMAGES, MARKERS["<|image|>"]) | dict.fromkeys(SOUNDS, MARKERS["<|audio|>"])
    parts = [
        token for part in PROMPTS[name] for token in ([placeholders[part]] if part in placeholders else spelt(part))
    ]
    return [2, 105, *spelt("user\n"), *parts, 106, *spelt("\n"), 105, *spelt("model\n")]


@cache
def golden():
    with np.load(GOLDEN) as arrays:
        return dict(arrays)


def draw(name, shape, *facts):
    return tiny.draw(name, shape or [1], *facts).reshape(shape)


def weights():
    """Return the towers' tensors, by Hugging Face's names."""
    return {name: draw(name, *facts) for name, facts in json.loads(str(golden()["statistics"])).items()}


def text_weights():
    return {name.replace("model.", "model.language_model.", 1): value for name, value in tiny.weights("e2b").items()}


def write_folder(folder, towers=None, shards=1):
    tiny.write_folder(folder, "e2b", CONFIG, text_weights() | (weights() if towers is None else towers), shards)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= MARKERS
    spec["added_tokens"] += [spec["added_tokens"][0] | {"id": i, "content": marker} for marker, i in MARKERS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder
