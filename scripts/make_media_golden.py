"""Write tests/golden/towers.npz from transformers' processors and model.

    python -m scripts.make_media_golden GEMMA4_FOLDER

It needs the environment of scripts/make_golden.py, and pillow.
"""

import copy
import io
import json
import math
import re
import sys
import zlib
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Gemma4AudioFeatureExtractor, Gemma4Config, Gemma4ForConditionalGeneration
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from scripts.make_golden import real_statistics, with_bf16_kv
from tests.support import tiny_towers as towers

BUDGETS = (70, 140, 280, 560, 1120)
SIDES = (1, 2, 3, 7, 47, 48, 49, 70, 210, 280, 333, 480, 640, 672, 768, 960, 1080, 1120, 1920, 3024, 4032, 13440, 65535)
LENGTHS = (161, 320, 321, 640, 800, 801, 1441, 16000, 53000, 479_360, 479_521, 480_000)


def statistics(name: str, shape: list[int], real: dict[str, dict[str, str]]) -> list[Any]:
    """Return a tensor's shape, mean, deviation, minimum and maximum, after the real tensor's."""
    row, gain = real[name], 1.0
    if len(shape) == 2:
        gain = math.sqrt(int(row["shape"].split("x")[1]) / shape[1])
    elif "per_dim_scale" in name:  # scores large enough for their cap to matter
        return [shape, -1, 1, -4, 2]
    elif re.search(r"[qk]_norm", name):  # the real ones are constant, which would hide a wrong order
        return [shape, float(row["mean"]), 0.2 * float(row["mean"]), 0.1, 2]
    return [shape, *(float(row[key]) * gain for key in ("mean", "std", "min", "max"))]


def calibrate(model: Any, facts: dict[str, list[Any]]) -> None:
    """Set every clipping bound so that it bites. In layer 0 maps of one input share its bounds, as real ones do."""

    def fit(path: str, module: Any, inputs: Any) -> None:
        tail = 0.01 + (zlib.crc32(path.encode()) % 100 / 5000 if ".layers.1." in path else 0)
        x = inputs[0]
        for side in "input", "output":
            bounds = torch.from_numpy(np.quantile(x.numpy(), [tail, 1 - 2 * tail])).bfloat16().tolist()
            for name, bound in zip((f"{side}_min", f"{side}_max"), bounds, strict=True):
                getattr(module, name).fill_(bound)
                facts[f"{path}.{name}"] = [[], bound, 0, bound, bound]
            x = module.linear(x.clamp(*bounds)) if side == "input" else x

    linears = [pair for pair in model.named_modules() if isinstance(pair[1], modeling_gemma4.Gemma4ClippableLinear)]
    hooks = [module.register_forward_pre_hook(partial(fit, path)) for path, module in linears]
    soft_tokens(model)
    for hook in hooks:
        hook.remove()


def image_inputs(name: str) -> Any:
    image, budget = Image.open(io.BytesIO(towers.file(name))), towers.IMAGES[name][3]
    return Gemma4ImageProcessorPil()(image, max_soft_tokens=budget, return_tensors="pt")


def audio_inputs(count: int) -> Any:
    return Gemma4AudioFeatureExtractor()([towers.sound(count).astype(np.float32) / 32768], return_tensors="pt")


def audio_tokens(inputs: Any) -> int:
    return int(inputs["input_features_mask"][0, ::4].sum())


def model_inputs(prompt: str) -> dict[str, Any]:
    parts = towers.PROMPTS[prompt]
    images = [image_inputs(part) for part in parts if part in towers.IMAGES]
    sounds = [audio_inputs(towers.SOUNDS[part]) for part in parts if part in towers.SOUNDS]
    counts = {
        towers.MARKERS["<|image|>"]: iter(int(image["num_soft_tokens_per_image"][0]) for image in images),
        towers.MARKERS["<|audio|>"]: map(audio_tokens, sounds),
    }
    ids = []
    for token in towers.prompt_tokens(prompt):
        ids += [token + 1, *[token] * next(counts[token]), token + 2] if token in counts else [token]
    inputs = {"input_ids": torch.tensor([ids]), **(sounds[0] if sounds else {})}
    for key, padding in (("pixel_values", 0), ("image_position_ids", -1)) if images else ():
        inputs[key] = torch.nn.utils.rnn.pad_sequence([image[key][0] for image in images], True, padding)
    return inputs


def preprocessing() -> dict[str, Any]:
    cases = product(SIDES, SIDES, BUDGETS)
    arrays: dict[str, Any] = {
        "sizes": [(h, w, budget, *get_aspect_ratio_preserving_size(h, w, 16, 9 * budget, 3)) for h, w, budget in cases],
        "lengths": [(count, audio_tokens(audio_inputs(count))) for count in LENGTHS],
    }
    for name in towers.IMAGES:
        inputs = image_inputs(name)
        real = inputs["image_position_ids"][0, :, 0] >= 0
        arrays[f"{name} patches"] = (inputs["pixel_values"][0, real][towers.KEPT_PATCHES] * 255).round().byte().numpy()
        arrays[f"{name} positions"] = inputs["image_position_ids"][0, real][towers.KEPT_PATCHES].numpy()
    for name, count in towers.SOUNDS.items():
        inputs = audio_inputs(count)
        arrays[f"{name} mel"] = inputs["input_features"][inputs["input_features_mask"]][towers.KEPT].numpy()
    return arrays


def soft_tokens(model: Any) -> dict[str, np.ndarray]:
    rows = {}
    for name in towers.IMAGES:
        inputs = image_inputs(name)
        output = model.model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
        rows[name] = torch.cat(list(output.pooler_output)).reshape(-1, model.config.text_config.hidden_size)
    for name, count in towers.SOUNDS.items():
        output = model.model.get_audio_features(**audio_inputs(count))
        rows[name] = output.pooler_output[output.attention_mask]
    return {name: soft[towers.KEPT].float().numpy() for name, soft in rows.items()}


@torch.no_grad()
def main() -> None:
    real = real_statistics(Path(sys.argv[1]))
    config = Gemma4Config(**json.loads(json.dumps(towers.CONFIG)), attn_implementation="eager")
    model, text, facts = Gemma4ForConditionalGeneration(config).eval(), towers.text_weights(), {}
    for name, value in model.state_dict().items():
        if name != "lm_head.weight":
            if name not in text:
                facts[name] = statistics(name, list(value.shape), real)
            drawn = text[name] if name in text else towers.draw(name, *facts[name])
            value.copy_(torch.from_numpy(drawn.astype(np.float32)))

    calibrate(model, facts)
    arrays = preprocessing()
    exact, rounded = soft_tokens(model), soft_tokens(copy.deepcopy(model).bfloat16())
    for name, soft in exact.items():
        arrays[f"{name} bf16 error"] = np.linalg.norm(rounded[name] - soft) / np.linalg.norm(soft)
    modeling_gemma4.eager_attention_forward = with_bf16_kv(modeling_gemma4.eager_attention_forward)
    arrays |= {f"{name} soft": soft for name, soft in soft_tokens(model).items()}
    for prompt in towers.PROMPTS:
        inputs = model_inputs(prompt)
        arrays[f"{prompt} length"] = inputs["input_ids"].shape[1]
        arrays[f"{prompt} logits"] = model(**inputs).logits[0, -towers.LAST_ROWS :].numpy()
    np.savez_compressed(towers.GOLDEN, statistics=json.dumps(facts), **arrays)


if __name__ == "__main__":
    main()
