"""Folders of derived files under IRON_SERVE_HOME: whole, current and undamaged, or else rebuilt."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from iron_serve.errors import StartupError

log = logging.getLogger(__name__)

MANIFEST, ORIGIN = "manifest.json", "origin.txt"


def home() -> Path:
    chosen = os.environ.get("IRON_SERVE_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("iron-serve", False)


def fingerprint(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def code_version(package: Path) -> str:
    """Return a version that changes with any edit to a package, so that none can be forgotten."""
    return fingerprint([path.read_bytes() for path in sorted(package.glob("*.py"))])


def cached_folder(name: str, stamp: str, build: Callable[[Path], None], origin: Path | str = "") -> Path:
    """Return the folder `name`, first having `build` fill it unless it is intact and was built for `stamp`.

    `origin` is the file or repository that `iron-serve list` shows it under.
    """
    folder = home() / name
    draft = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if _is_current(folder, stamp):
                return folder
            if folder.exists():
                log.info("Rebuilding %s: it is out of date or damaged", folder)
                shutil.rmtree(folder)
            shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
            draft.mkdir()
            try:
                if origin:
                    (draft / ORIGIN).write_text(str(origin), encoding="utf-8", errors="replace")
                build(draft)
                (draft / MANIFEST).write_text(json.dumps(_manifest(draft, stamp)), encoding="utf-8")
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise StartupError(f"cannot build {folder}: {error}. IRON_SERVE_HOME chooses another folder") from error
    return folder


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
