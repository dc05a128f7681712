"""What iron-serve has downloaded or converted. All of it lies under IRON_SERVE_HOME."""

import shutil
from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from iron_serve.errors import StartupError
from iron_serve.home import ORIGIN, home
from iron_serve.weights.hub import repository_of
from iron_serve.weights.locate import ALIASES, NPU_ALIASES


def stored() -> dict[str, list[Path]]:
    """Return our folders, by the Hub repository or the user's file or folder that they came from."""
    origins = {path.parent: path.read_text(encoding="utf-8") for path in home().glob(f"*/*/{ORIGIN}")}
    origins |= {path: f"/{path.name}" for path in home().glob("downloads/models--*") if path.is_dir()}
    folders = defaultdict(list)
    for folder, origin in sorted(origins.items()):
        folders[repository_of(Path(origin)) or origin].append(folder)
    return dict(sorted(folders.items()))


def size_of(folders: list[Path]) -> int:
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if not path.is_dir())


def remove(model: str) -> int:
    """Return how many bytes that freed."""
    names = {ALIASES.get(model.lower()), NPU_ALIASES.get(model.lower()), model, model.partition(":")[0]}
    path = Path(model).expanduser().resolve()
    matches = (
        folders
        for origin, folders in stored().items()
        if origin in names
        or (Path(origin).is_absolute() and path in (Path(origin).resolve(), Path(origin).parent.resolve()))
    )
    folders = [folder for match in matches for folder in match]
    if not folders:
        raise StartupError(f"nothing is stored for {model!r}. `iron-serve list` shows what is")
    size = size_of(folders)
    for folder in folders:
        try:
            with FileLock(f"{folder}.lock"):
                shutil.rmtree(folder)
        except OSError as error:
            raise StartupError(f"cannot remove {folder}: {error}") from error
    return size
