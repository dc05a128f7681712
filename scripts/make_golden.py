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
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.llama import modeling_llama

from tests.support import tiny

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_LAYERS = (0, 1, 4, 8, 11, 14, 15, 32, 34)  # of the same kinds, and with the extreme norms and scalars


def real_statistics(gemma4: Path) -> dict[str, dict[str, str]]:
    with (gemma4 / "e2b" / "tensors.tsv").open(encoding="utf-8") as file:
        return {row["name"]: row for row in csv.DictReader(file, delimiter="\t")}


def statistics(name: str, shape: list[int], real: dict[str, dict[str, str]] | None) -> list[Any]:
    """Return a tensor's shape, mean, deviation, minimum and maximum."""
    if real is None and "q_norm" in name:
        return [shape, 1, 0.1, 0.5, 1.5]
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


def random_model(config: dict[str, Any], real: dict[str, dict[str, str]] | None) -> tuple[Any, str]:
    """Return the model, and the statistics that its weights were drawn from."""
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager", dtype=torch.float32).eval()
    state = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    if settings.tie_word_embeddings:
        del state["lm_head.weight"]
    facts = {key: statistics(key, list(value.shape), real) for key, value in state.items()}
    for key, value in state.items():
        value.copy_(torch.from_numpy(tiny.draw(key, *facts[key]).astype(np.float32)))
    return model, json.dumps(facts)


def write_random(name: str, real: dict[str, dict[str, str]] | None) -> None:
    model, facts = random_model(tiny.CONFIGS[name], real)
    logits = model(torch.tensor([tiny.tokens()])).logits[0, tiny.POSITIONS].numpy()
    np.savez_compressed(tiny.GOLDEN / f"{name}.npz", statistics=facts, logits=logits)


def write_assistant(real: dict[str, dict[str, str]]) -> None:
    """Four guesses after the last token. As in decode, the target hands over one window of its sliding KV."""
    (target, _), (drafter, facts) = random_model(tiny.CONFIGS["e2b"], real), random_model(tiny.ASSISTANT, None)
    drafter.masked_embedding.token_ordering.copy_(torch.from_numpy(tiny.TOKEN_ORDERING))
    ids = torch.tensor([tiny.tokens()])
    seen = target.model(ids[:, :-1], return_shared_kv_states=True)
    kv = dict(seen.shared_kv_states)
    kv["sliding_attention"] = tuple(x[:, :, -tiny.WINDOW :] for x in kv["sliding_attention"])
    token, state, logits = ids[:, -1:], seen.last_hidden_state[:, -1:], []
    for _ in range(4):
        inputs = torch.cat([target.get_input_embeddings()(token), state], dim=-1)
        step = drafter(inputs_embeds=inputs, position_ids=torch.tensor([[tiny.LENGTH - 1]]), shared_kv_states=kv)
        token, state = step.logits.argmax(dim=-1), step.last_hidden_state
        logits.append(step.logits[0, 0].numpy())
    np.savez_compressed(tiny.GOLDEN / "assistant.npz", statistics=facts, logits=logits)


def write_trained() -> None:
    """Keep the final hidden states: times the embedding they give the logits, in a hundredth of the space."""
    ids = AutoTokenizer.from_pretrained(TRAINED)((tiny.GOLDEN / "passage.txt").read_text(encoding="utf-8")).input_ids
    model = AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    hidden = model.model(torch.tensor([ids])).last_hidden_state[0].numpy()
    np.savez_compressed(tiny.GOLDEN / "smollm2.npz", ids=ids, hidden=hidden)


@torch.no_grad()
def main() -> None:
    real = real_statistics(Path(sys.argv[1]))
    write_trained()
    for module in modeling_gemma4, modeling_llama:
        module.eager_attention_forward = with_bf16_kv(module.eager_attention_forward)
    write_assistant(real)
    for name in tiny.CONFIGS:
        write_random(name, None if name == "llama" else real)


if __name__ == "__main__":
    main()
