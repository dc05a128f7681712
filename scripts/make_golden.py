"""Write tests/golden/*.npz from transformers, so that the tests need no torch.

    python -m scripts.make_golden GEMMA4_FOLDER

Run it in an environment of its own, with torch, transformers and ml_dtypes: transformers needs an older tokenizers
than iron-serve does. GEMMA4_FOLDER holds e2b/tensors.tsv, the statistics of the real E2B's tensors.
"""

import csv
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_LAYERS = (0, 1, 4, 8, 11, 14, 15, 32, 34)  # of the same kinds, and with the extreme norms and scalars


def statistics(name: str, shape: list[int], real: dict[str, dict[str, str]] | None) -> list[Any]:
    """Return a tensor's shape, mean, deviation, minimum and maximum."""
    if real is None:
        return [shape, 1, 0.3, -1, 4] if len(shape) == 1 else [shape, 0, shape[1] ** -0.5, -1, 1]
    name = re.sub(r"(?<=layers\.)\d+", lambda index: str(REAL_LAYERS[int(index[0])]), name)
    row = real[name.replace("model.", "model.language_model.", 1)]
    # Narrow matrices get larger weights, so that their outputs have the real size. Embeddings would saturate the cap.
    projects = len(shape) == 2 and "embed_tokens" not in name
    gain = math.sqrt(int(row["shape"].split("x")[1]) / shape[1]) if projects else 1
    return [shape, *(float(row[key]) * gain for key in ("mean", "std", "min", "max"))]


def with_bf16_kv(attend: Callable[..., Any]) -> Callable[..., Any]:
    def rounded(module: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
        return attend(module, query, key.bfloat16().float(), value.bfloat16().float(), *rest, **options)

    return rounded


def write_random(name: str, real: dict[str, dict[str, str]] | None) -> None:
    config = AutoConfig.for_model(**json.loads(json.dumps(tiny.CONFIGS[name])))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    state = {key: value for key, value in model.state_dict().items() if not (real and key == "lm_head.weight")}
    facts = {key: statistics(key, list(value.shape), real) for key, value in state.items()}
    for key, value in state.items():
        value.copy_(torch.from_numpy(tiny.draw(key, *facts[key]).astype(np.float32)))
    module: Any = sys.modules[type(model).__module__]
    exact, module.eager_attention_forward = module.eager_attention_forward, with_bf16_kv(module.eager_attention_forward)
    logits = model(torch.tensor([tiny.tokens()])).logits[0, tiny.POSITIONS].numpy()
    module.eager_attention_forward = exact
    np.savez_compressed(tiny.GOLDEN / f"{name}.npz", statistics=json.dumps(facts), logits=logits)


def write_trained() -> None:
    """Keep the final hidden states: times the embedding they give the logits, in a hundredth of the space."""
    ids = AutoTokenizer.from_pretrained(TRAINED)((tiny.GOLDEN / "passage.txt").read_text(encoding="utf-8")).input_ids
    model = AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    hidden = model.model(torch.tensor([ids])).last_hidden_state[0].numpy()
    np.savez_compressed(tiny.GOLDEN / "smollm2.npz", ids=ids, hidden=hidden)


@torch.no_grad()
def main() -> None:
    with (Path(sys.argv[1]) / "e2b" / "tensors.tsv").open(encoding="utf-8") as file:
        real = {row["name"]: row for row in csv.DictReader(file, delimiter="\t")}
    for name in tiny.CONFIGS:
        write_random(name, None if name == "llama" else real)
    write_trained()


if __name__ == "__main__":
    main()
