"""Finds a tokenizer's files, on disk or on the Hugging Face hub."""

import os
from contextlib import suppress
from pathlib import Path

FILE_NAME = "tokenizer.json"
CONFIG_NAME = "tokenizer_config.json"


def locate(name: str | os.PathLike[str]) -> Path:
    """The `tokenizer.json` of a hub name, a folder or the file itself."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= FILE_NAME
        if not path.is_file():
            raise ValueError(f"the folder {path.parent} holds no {FILE_NAME}")
    if path.is_file():
        return path
    if (found := _fetch(os.fspath(name), FILE_NAME)) is None:
        raise ValueError(f"name {os.fspath(name)!r} is no file or folder, and the hub has no {FILE_NAME} for it")
    return found


def locate_config(name: str | os.PathLike[str], file: Path) -> Path | None:
    """The `tokenizer_config.json` that goes with the `file` found for `name`, if there is one."""
    if file.name == FILE_NAME and (beside := file.with_name(CONFIG_NAME)).is_file():
        return beside
    return None if Path(name).expanduser().exists() else _fetch(os.fspath(name), CONFIG_NAME)


def _fetch(name: str, file: str) -> Path | None:
    """Looks in the hub's cache first, since importing its client and asking it take longer than all the rest."""
    from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_OFFLINE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / "main").read_text()
        if (path := repository / "snapshots" / commit / file).is_file():
            return path
        if file == CONFIG_NAME and (HF_HUB_OFFLINE or (repository / ".no_exist" / commit / file).exists()):
            return None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if file == CONFIG_NAME and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # no network, and only the vocabulary has been downloaded
        raise ValueError(f"name {name!r} is no file or folder, and the hub gave no {file} for it: {error}") from error
