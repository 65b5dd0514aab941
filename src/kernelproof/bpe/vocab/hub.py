"""Finds a tokenizer's files, on disk or on the Hugging Face hub."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelproof._utils.validation import check_flag
from kernelproof.bpe.vocab import disk_cache

FILE_NAME = "tokenizer.json"
_FILE_NAMES = (FILE_NAME, "tekken.json", "tokenizer.model")  # the first that a model has is its vocabulary
_ANY_FILE = f"{', '.join(_FILE_NAMES[:-1])} or {_FILE_NAMES[-1]}"
OPTIONS = ("revision", "token", "cache_dir", "local_files_only")  # for the hub's client


def find(name: str | os.PathLike[str], **options: Any) -> "Local | Revision":
    _check_options(options)
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a name on the hub or a path, not {name!r}")
    path = Path(name).expanduser()
    return Local(path) if path.exists() else Revision(os.fspath(name), options)


class Local:
    """A folder, or a vocabulary's file that stands alone."""

    def __init__(self, path: Path) -> None:
        self._path, self.is_alone = path, not path.is_dir()
        if self.is_alone and not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        if (found := path if self.is_alone else next(filter(None, map(self.beside, _FILE_NAMES)), None)) is None:
            raise ValueError(f"the folder {path} holds no {_ANY_FILE}")
        self.tokenizer = found

    def beside(self, file: str) -> Path | None:
        """Another of its files, or None if it has none of that name."""
        if not os.path.lexists(path := self._path / file):
            return None
        if not path.is_file():
            raise ValueError(f"{path} is a broken link, or is not a file")
        return path


class Revision:
    """One commit of a model on the hub: the newest, or the cached one if the hub cannot be asked, as in transformers.

    The cache is read here, because importing the hub's client takes longer than all the rest of a start.
    """

    is_alone = False

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        from huggingface_hub import constants

        self._name, self._options = name, options
        self._is_offline = bool(options.get("local_files_only") or constants.HF_HUB_OFFLINE)
        cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        self._repository = cache / "--".join(["models", *name.split("/")])
        self.tokenizer = (self._cached_tokenizer() if self._is_offline else None) or self._downloaded_tokenizer()

    def _downloaded_tokenizer(self) -> Path:
        for place, file in enumerate(_FILE_NAMES):
            if path := self._download(file):
                for missing in _FILE_NAMES[:place]:
                    self._note_missing(path.parent, missing)
                return path
        raise ValueError(f"name {self._name!r} is no file or folder, and the hub has no {_ANY_FILE} for it")

    def beside(self, file: str) -> Path | None:
        """Another file of that commit. None only if the hub has said, now or earlier, that there is none."""
        snapshot = self.tokenizer.parent
        if (snapshot / file).is_file():
            return snapshot / file
        if self._is_missing(snapshot, file, self._is_offline):
            return None
        if (path := self._download(file)) is None:
            self._note_missing(snapshot, file)
        elif path.parent.name != snapshot.name:
            raise ValueError(f"{self._name} changed on the hub while it was being loaded: load it again")
        return path

    def _is_missing(self, snapshot: Path, file: str, is_offline: bool) -> bool:
        if (self._repository / ".no_exist" / snapshot.name / file).exists() or self._is_unlisted(snapshot, file):
            return True
        return is_offline and self._marker(snapshot, file).exists()

    def _note_missing(self, snapshot: Path, file: str) -> None:
        with suppress(OSError):
            self._marker(snapshot, file).parent.mkdir(parents=True, exist_ok=True)
            self._marker(snapshot, file).touch()

    def _marker(self, snapshot: Path, file: str) -> Path:
        """Our record of a 404. A mirror's leaves none in the hub's cache, and may be a proxy's passing fault.

        So it lies apart from that cache, which transformers reads too, and counts only offline.
        """
        return disk_cache.folder() / "not-on-hub" / self._repository.name / snapshot.name / file

    def _cached_tokenizer(self) -> Path | None:
        commit = self._options.get("revision") or "main"
        with suppress(OSError, ValueError):
            commit = (self._repository / "refs" / commit).read_text()
        snapshot = self._repository / "snapshots" / commit
        for file in _FILE_NAMES if os.path.isdir(snapshot) else ():  # noqa: PTH112 (a name may be too long for a file's)
            if (snapshot / file).is_file():
                return snapshot / file
            if not self._is_missing(snapshot, file, True):
                break
        return None

    def _is_unlisted(self, snapshot: Path, file: str) -> bool:
        """`hf download` leaves no markers, but a list of the commit's files."""
        with suppress(OSError, ValueError, KeyError):
            listing = json.loads((self._repository / "trees" / f"{snapshot.name}.json").read_bytes())
            return any(name in listing["files"] for name in _FILE_NAMES) and file not in listing["files"]
        return False

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._name, file, **self._options))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client passes on those of its HTTP library
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            if type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404:
                return None  # from a mirror, which leaves out the hub's error code
            is_unreachable = not isinstance(error, OSError | ValueError)
            has_no_connection = cause is not None and not isinstance(cause, OSError)  # an HTTP status is an OSError
            if (is_unreachable or has_no_connection) and file in _FILE_NAMES and (cached := self._cached_tokenizer()):
                return cached
            if file not in _FILE_NAMES and has_no_connection and self._marker(self.tokenizer.parent, file).exists():
                return None
            raise ValueError(self._failure(file, cause or error)) from error

    def _failure(self, file: str, error: BaseException) -> str:
        from huggingface_hub import errors

        if self._is_offline and file != FILE_NAME:
            return (
                f"the hub's cache holds only part of {self._name}: it has no {file}, and no record that the model "
                "has none. Load it once with the hub in reach"
            )
        if self._is_offline or type(error) in (errors.RepositoryNotFoundError, errors.HFValidationError):
            return f"name {self._name!r} is no file or folder, and the hub gave no {file} for it: {error}"
        return f"the hub gave no {file} for {self._name!r}: {error}"


def _check_options(options: dict[str, Any]) -> None:
    check_flag("local_files_only", options.get("local_files_only", False))
    for option, kinds, words in (
        ("revision", str, "a str"),
        ("token", str | bool, "a str, True or False"),
        ("cache_dir", str | os.PathLike, "a path"),
    ):
        if (value := options.get(option)) is not None and not isinstance(value, kinds):
            raise TypeError(f"{option} must be {words}, not {type(value).__name__}")
