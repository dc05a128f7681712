"""transformers' side of scripts/bench_media.py, which starts it in the environment of scripts/make_media_golden.py.

It builds a model of full size with random weights and saves its towers. Then, for each file named on its input, it
prints the seconds to the first token, and the prompt's length.
"""

import json
import re
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import Gemma4AudioFeatureExtractor, Gemma4Config, Gemma4ForConditionalGeneration
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil


def random_model(config_file: str, dtype: torch.dtype) -> Any:
    """To save memory, the per-layer table is short and text layers share matrices, each larger than any cache."""
    settings = json.loads(Path(config_file).read_bytes())
    settings["text_config"]["vocab_size_per_layer_input"] = 1024
    config = Gemma4Config(**settings)
    with torch.device("meta"):
        model = Gemma4ForConditionalGeneration(config)
    shared: dict[Any, torch.nn.Parameter] = {}
    for path, module in model.named_modules():
        for name, empty in module.named_parameters(recurse=False):
            key = (re.sub(r"language_model\.layers\.\d+", "", path), name, empty.shape)
            if key not in shared and path != "lm_head":
                values = torch.empty(empty.shape, dtype=dtype)
                values = values.normal_(0, empty[0].numel() ** -0.5) if empty.ndim > 1 else values.fill_(0.5)
                shared[key] = torch.nn.Parameter(values, requires_grad=False)
            setattr(module, name, shared.get(key, empty))
        for name, empty in module.named_buffers(recurse=False):
            value = {"min": -8, "max": 8, "cap": 50}.get(name[-3:], 0.5)
            setattr(module, name, torch.full(empty.shape, value, dtype=dtype))
    model.lm_head.weight = model.model.language_model.embed_tokens.weight
    return model.eval()


def first_token(model: Any, path: str, words: int) -> int:
    if path.endswith(".wav"):
        with wave.open(path) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768
        inputs = Gemma4AudioFeatureExtractor()([samples], return_tensors="pt")
        soft = [model.config.audio_token_id] * int(inputs["input_features_mask"][0, ::4].sum())
    else:
        inputs = Gemma4ImageProcessorPil()(Image.open(path), return_tensors="pt")
        soft = [model.config.image_token_id] * int(inputs.pop("num_soft_tokens_per_image")[0])
    ids = torch.tensor([[2, 5, *soft, 6, *range(10, 10 + words)]])
    model(input_ids=ids, **inputs, logits_to_keep=1).logits.argmax()
    return ids.shape[1]


@torch.inference_mode()
def main() -> None:
    config_file, dtype, threads, words, towers_file = sys.argv[1:]
    torch.set_num_threads(int(threads))
    model = random_model(config_file, getattr(torch, dtype))
    if not Path(towers_file).exists():
        state = model.state_dict().items()
        save_file({name: value for name, value in state if re.search("vision|audio", name)}, towers_file)
    print("ready", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        length = first_token(model, line.strip(), int(words))
        print(time.perf_counter() - start, length, flush=True)


if __name__ == "__main__":
    main()
