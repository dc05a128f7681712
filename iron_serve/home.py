"""Folders of derived files under IRON_SERVE_HOME: whole, current and undamaged, or else rebuilt."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from types import ModuleType

import platformdirs
import xxhash
from filelock import FileLock

from iron_serve.errors import StartupError

log = logging.getLogger(__name__)

MANIFEST, ORIGIN = "manifest.json", "origin.txt"


def home() -> Path:
    chosen = os.environ.get("IRON_SERVE_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("iron-serve", False)


def origin_of(path: Path) -> Path:
    """Return one name for every route to this file or folder. A linked file keeps its own, as the Hub's need to."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def fingerprint(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def code_version(*packages: ModuleType) -> str:
    """Return a version that changes with any edit to these packages, so that none can be forgotten."""
    folders = (Path(package.__path__[0]) for package in packages)
    return fingerprint([path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))])


def files_version(paths: Iterable[Path]) -> str:
    """Return a version that changes when one of the files is written, added or removed, without reading them."""
    found = [(path.name, path.stat()) for path in paths if path.exists()]
    return fingerprint([(name, stat.st_size, stat.st_mtime_ns) for name, stat in found])


def cached_folder(name: str, stamp: str, build: Callable[[Path], None], origin: Path | str = "") -> Path:
    """Return the folder `name`, first having `build` fill it unless it is intact and was built for `stamp`.

    `origin` is the file or repository that `iron-serve list` shows it under.
    """
    folder = home() / name
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if _is_current(folder, stamp):
                return folder
            if folder.exists():
                log.info("Rebuilding %s: it is out of date or damaged", folder)
                shutil.rmtree(folder)
            shutil.rmtree(_draft_of(folder), ignore_errors=True)  # left by a process that was killed
            with drafted(folder) as draft:
                if origin:
                    (draft / ORIGIN).write_text(str(origin), encoding="utf-8", errors="replace")
                build(draft)
                (draft / MANIFEST).write_text(json.dumps(_manifest(draft, stamp)), encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot build {folder}: {error}. IRON_SERVE_HOME chooses another folder") from error
    return folder


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Yield a new folder to fill, which then takes this name. So the folder appears whole, or not at all."""
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.partial")


def _is_current(folder: Path, stamp: str) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return bool(json.loads((folder / MANIFEST).read_bytes()) == _manifest(folder, stamp))
    return False


def _manifest(folder: Path, stamp: str) -> dict[str, object]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {"stamp": stamp, "files": {path.relative_to(folder).as_posix(): _checksum(path) for path in files}}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_64).hexdigest()
