"""Download from the Hugging Face Hub. Its library is slow to import, so that waits until it is needed."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from iron_serve.errors import StartupError
from iron_serve.home import cached_folder, fingerprint, home

log = logging.getLogger(__name__)

Chooser = Callable[[list[str]], list[str]]  # given the names of a repository's files, returns those to download
_REPOSITORY = re.compile(r"/models--([^/]+?)--([^/]+)")  # how the Hub's cache names a folder
_SNAPSHOT = re.compile(_REPOSITORY.pattern + r"/snapshots/[0-9a-f]{40}$")


def download(repository: str, variant: str | None, choose: Chooser) -> list[Path]:
    """The first call for a variant fixes the revision and the files, so later ones need no network."""
    from huggingface_hub import try_to_load_from_cache

    def pin(folder: Path) -> None:
        revision, names = _listing(repository, None)
        (folder / "files.json").write_text(json.dumps([revision, choose(names)]), encoding="utf-8")

    place = f"hub/{repository.replace('/', '--')}--{variant or 'default'}"
    folder = cached_folder(place, fingerprint(repository, variant), pin, repository)
    revision, names = json.loads((folder / "files.json").read_bytes())
    # What Hugging Face's own cache has whole is used in place. Our downloads are kept apart, for `rm` to find.
    shared = all(isinstance(try_to_load_from_cache(repository, name, revision=revision), str) for name in names)
    return [_fetch(repository, revision, name, None if shared else home() / "downloads") for name in names]


def add_to_snapshot(repository: str, snapshot: Path, choose: Chooser) -> None:
    """Download more of the revision that a folder of the Hub's cache holds."""
    for name in choose(_listing(repository, snapshot.name)[1]):
        log.info("Downloading %s from %s; this happens once", name, repository)
        _fetch(repository, snapshot.name, name, snapshot.parents[2])


def repository_of(path: Path) -> str | None:
    """Return the repository that a path in the Hub's cache came from."""
    return _named(_REPOSITORY.search(path.as_posix()))


def repository_of_snapshot(folder: Path) -> str | None:
    """Return the repository only if the folder is one revision in the Hub's cache, so that more can be added to it."""
    return _named(_SNAPSHOT.search(folder.as_posix()))


def _named(match: re.Match[str] | None) -> str | None:
    return f"{match[1]}/{match[2]}" if match else None


def _listing(repository: str, revision: str | None) -> tuple[str | None, list[str]]:
    from huggingface_hub import model_info

    with _reaching(repository):
        info = model_info(repository, revision=revision, timeout=30)
    return info.sha, [file.rfilename for file in info.siblings or []]


def _fetch(repository: str, revision: str, name: str, cache: Path | None) -> Path:
    from huggingface_hub import hf_hub_download

    with _reaching(repository):
        return Path(hf_hub_download(repository, name, revision=revision, cache_dir=cache))


@contextmanager
def _reaching(repository: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except (OSError, httpx2.HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404):
            cause = f"the Hub answered {status}"
            advice = f"Check the name, accept any terms at https://huggingface.co/{repository} and set HF_TOKEN"
        else:
            cause, advice = str(error).strip().partition("\n")[0], "Check the network and free disk space"
        message = f"cannot download {repository}: {cause}. {advice}, or give --model a local file or folder"
        raise StartupError(message) from error
