"""Turn what the user calls a model into a file or folder on disk, downloading it if need be."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from iron_serve.errors import StartupError
from iron_serve.weights import hf_folder, hub, q4nx_folder

ALIASES = {
    "gemma4": "google/gemma-4-E2B-it-qat-q4_0-gguf",
    "gemma4:e2b": "google/gemma-4-E2B-it-qat-q4_0-gguf",
    "gemma4:e4b": "google/gemma-4-E4B-it-qat-q4_0-gguf",
}
NPU_ALIASES = {
    "gemma4": "FastFlowLM/Gemma4-E2B-IT-NPU2",
    "gemma4:e2b": "FastFlowLM/Gemma4-E2B-IT-NPU2",
    "gemma4:e4b": "FastFlowLM/Gemma4-E4B-IT-NPU2",
}
FASTFLOWLM_HOMES = ("~/.config/flm", "~/.flm", "~/Documents/flm")
PREFERRED_TYPES = ("q4_0", "q4_1", "q8_0", "q6_k")  # those that run as they are, fastest first
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


def locate(model: str, npu: bool = False) -> Path:
    """`model` is an alias, a .gguf file, a folder, `owner/repository` or `owner/repository:TYPE`.

    With `npu`, the aliases mean FastFlowLM's files.
    """
    path = Path(model).expanduser()
    if model.lower() not in ALIASES and model and path.exists():
        if path.name == q4nx_folder.WEIGHTS:
            return path.parent
        if (path / q4nx_folder.WEIGHTS).exists():
            return path
        if path.is_file() or ((path / "config.json").exists() and any(path.glob("*.safetensors"))):
            return path
        return path / _choose([file.name for file in path.iterdir()], None, model)[0]
    match = _REPOSITORY.fullmatch((NPU_ALIASES if npu else ALIASES).get(model.lower(), model))
    if match is None or model.lower().endswith(".gguf"):
        aliases = ", ".join(ALIASES)
        raise StartupError(f"{model!r} is not a file, a folder, a Hub repository (owner/name) or one of {aliases}")
    repository, wanted = match.groups()
    if folder := _fastflowlm_copy(repository):
        return folder
    first, *_ = hub.download(repository, wanted, lambda names: _choose(names, wanted, repository))
    return first if first.suffix.lower() == ".gguf" else first.parent


def _fastflowlm_copy(repository: str) -> Path | None:
    """Return the folder that FastFlowLM has downloaded this repository to, if it has."""
    owner, name = repository.split("/")
    homes = filter(None, (os.environ.get("FLM_MODEL_PATH"), *FASTFLOWLM_HOMES)) if owner == "FastFlowLM" else ()
    folders = (Path(home, "models", name).expanduser() for home in homes)
    return next((folder for folder in folders if all((folder / file).is_file() for file in q4nx_folder.FILES)), None)


def names_of(model: str) -> list[str]:
    """Return what clients may call the model. The first is the one to list, and gives away no local path."""
    path = Path(model).expanduser()
    if repository := ALIASES.get(model.lower()):
        return [model, *(alias for alias in ALIASES if ALIASES[alias] == repository), repository]
    if not path.exists():
        return [model]
    return [path.stem, path.name, model] if path.is_file() else [path.resolve().name, model]


def _choose(names: list[str], wanted: str | None, place: str) -> list[str]:
    """Return the files that make up the model: FastFlowLM's set, the Hugging Face set, or one GGUF file."""
    if not wanted and q4nx_folder.WEIGHTS in names:
        return [name for name in names if name in q4nx_folder.FILES]
    if not wanted and any(fnmatch(name, "model*.safetensors") for name in names):
        if "config.json" not in names:
            raise StartupError(f"{place} has safetensors weights but no config.json")
        return [name for name in names if any(fnmatch(name, pattern) for pattern in hf_folder.FILES)]
    models = [name for name in names if name.lower().endswith(".gguf") and not re.search("mmproj|mtp", name.lower())]
    if not models:
        raise StartupError(f"{place} holds no model: no .gguf file, model.safetensors or model.q4nx")
    if len(models) == 1 and not wanted:
        return models
    for tag in [wanted] if wanted else PREFERRED_TYPES:
        matches = [name for name in models if re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", name, re.I)]
        if len(matches) == 1:
            return matches
        if matches:
            break
    raise StartupError(
        f"name one of the files in {place}, by its path or as owner/name:TYPE: {', '.join(sorted(models))}"
    )
