"""Finds a model's files, downloading and converting them the first time."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from antiphon_engine.contract.errors import StartupError

logger = logging.getLogger(__name__)

# Raise it when a converter's output changes, so that older conversions are not loaded.
_FORMAT = 2
_HUB_TIMEOUT_S = max(30, constants.HF_HUB_ETAG_TIMEOUT)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class MissingFile(StartupError):
    """There is no such file, as against no way to fetch it."""


def hub_file(repo: str, name: str, revision: str | None = None) -> Path:
    """A file from Hugging Face. Once it is cached, the network is not used."""
    try:
        return Path(hf_hub_download(repo, name, revision=revision, local_files_only=True))
    except hub_errors.LocalEntryNotFoundError:
        pass
    try:
        # A download retries for half a minute before it admits that there is no network.
        get_hf_file_metadata(hf_hub_url(repo, name, revision=revision), timeout=_HUB_TIMEOUT_S)
        return Path(hf_hub_download(repo, name, revision=revision))
    except hub_errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"Hugging Face has no public model {repo}. Check the name, or set HF_TOKEN."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartupError(
            f"Hugging Face no longer has the revision of {repo} that was partly downloaded. "
            f"Delete {_cache_folder(repo)}, and start again."
        ) from error
    except Exception as error:
        if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == 404:
            raise MissingFile(f"Hugging Face has no {repo}/{name}. Check the name.") from error
        cause = _first_line(error.__cause__ or error)
        raise StartupError(
            f"Cannot download {name} of {repo} ({cause}). Check the network and the free disk "
            "space and start again, or name a folder that holds the model."
        ) from error


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _cached_revision(repo: str) -> str | None:
    """The commit that the hub's `main` was at when a file was last fetched from it."""
    ref = _cache_folder(repo) / "refs" / "main"
    return ref.read_text().strip() if ref.is_file() else None


class Source:
    """A model as its publisher ships it, in a folder or on Hugging Face.

    Unless a revision is given, the first file ever fetched from the hub fixes it. All others come
    from the same one, so they belong together and share a folder, whatever is pushed meanwhile.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self._revision = revision
        folder = Path(model).expanduser()
        self._folder = folder.resolve() if folder.is_dir() else None
        if not self._folder and not _HUB_NAME.fullmatch(model):
            raise StartupError(
                f"The model {model!r} is not a folder. Give a folder, or a Hugging Face name "
                "in the form publisher/model."
            )

    @property
    def cache_key(self) -> str:
        if not self._folder:
            return self.name.replace("/", "--")
        files = sorted(path for path in self._folder.iterdir() if path.is_file())
        state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return f"{self._folder.name}--{hashlib.sha256(repr(state).encode()).hexdigest()[:16]}"

    def file(self, name: str) -> Path:
        if not self._folder:
            self._revision = self._revision or _cached_revision(self.name)
            return hub_file(self.name, name, self._revision)
        if not (self._folder / name).is_file():
            raise MissingFile(f"{self._folder} has no {name}. Copy the whole model there.")
        return self._folder / name

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_bytes())

    def weight_files(self) -> list[Path]:
        try:
            return [self.file("model.safetensors")]
        except MissingFile as missing:
            try:
                index = self.json("model.safetensors.index.json")
            except MissingFile:
                raise missing from None
        return [self.file(shard) for shard in sorted(set(index["weight_map"].values()))]


Converter: TypeAlias = Callable[[Source, Path], None]


def converted(model: str, kind: str, convert: Converter) -> Path:
    """The folder of the model's conversion. It appears whole or not at all."""
    source = Source(model)
    cache = Path(constants.HF_ASSETS_CACHE) / "antiphon" / f"{kind}-{_FORMAT}"
    folder = cache / source.cache_key
    if folder.is_dir():
        return folder
    unfinished = cache / f"{folder.name}.unfinished"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{folder.name}.lock"):
            if not folder.is_dir():
                logger.info("Fetching and converting %s; this happens once", model)
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                convert(source, unfinished)
                unfinished.rename(folder)
    except OSError as error:
        raise StartupError(
            f"Cannot convert {model} into {cache} ({error.strerror}). "
            "Set HF_HOME to a writable folder with free space."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise StartupError(
            f"The files of {model} are damaged or of an unknown layout ({_first_line(error)}). "
            "Download them again, or choose another model."
        ) from error
    return folder


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a damaged model into one line."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"Cannot load {path} ({_first_line(error)}). Delete or replace it, and start again."
        ) from error


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
