"""Finds a tokenizer's files, on disk or on the Hugging Face hub."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

FILE_NAME = "tokenizer.json"
OPTIONS = ("revision", "token", "cache_dir", "local_files_only")  # for the hub's client


def locate(name: str | os.PathLike[str], **options: Any) -> Path:
    """The `tokenizer.json` of a hub name, a folder or the file itself."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= FILE_NAME
        if not path.is_file():
            raise ValueError(f"the folder {path.parent} holds no {FILE_NAME}")
    if path.is_file():
        return path
    if (found := _fetch(os.fspath(name), FILE_NAME, options)) is None:
        raise ValueError(f"name {os.fspath(name)!r} is no file or folder, and the hub has no {FILE_NAME} for it")
    return found


def locate_beside(name: str | os.PathLike[str], file: str, **options: Any) -> Path | None:
    """Another file of that hub name or folder, if it has one. A `tokenizer.json` that is named stands alone."""
    if (path := Path(name).expanduser()).exists():
        return path / file if (path / file).is_file() else None
    return _fetch(os.fspath(name), file, options)


def _fetch(name: str, file: str, options: dict[str, Any]) -> Path | None:
    """Looks in the hub's cache first, since importing its client and asking it take longer than all the rest."""
    from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_OFFLINE

    repository = Path(options.get("cache_dir") or HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / (options.get("revision") or "main")).read_text()
        if (path := repository / "snapshots" / commit / file).is_file():
            return path
        if file != FILE_NAME and (HF_HUB_OFFLINE or (repository / ".no_exist" / commit / file).exists()):
            return None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if file != FILE_NAME and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # no network, and only the vocabulary has been downloaded
        raise ValueError(f"name {name!r} is no file or folder, and the hub gave no {file} for it: {error}") from error
