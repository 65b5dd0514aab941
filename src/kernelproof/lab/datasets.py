"""The text that tokenizers are measured on."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub
import pandas as pd

from kernelproof.readers.documents import read_documents
from kernelproof.readers.formats import DEFAULT_FIELD, TEXT
from kernelproof.readers.sources import Source, inspect_all

GPT2_ON_HUB = "openai-community/gpt2"
WIKITEXT = "WikiText-103 test"
WIKITEXT_ON_HUB = ("Salesforce/wikitext", "wikitext-103-raw-v1/test-00000-of-00001.parquet", "dataset")
_WIKITEXT_SHA256 = "1001a65b51e1c1ca3d04f9c0a09691d80812d448dc59c5ccc265d5453ce968a8"  # of `Corpus.text`
_OPTION = re.compile(r":(field|format|encoding)=")


@dataclass(frozen=True)
class Corpus:
    name: str
    text: str = field(repr=False)  # the non-blank lines joined by "\n", as in GPUTOK's protocol
    sha256: str = field(repr=False)
    note: str  # how this departs from WikiText-103's test split; empty if it is that


def load_corpus(corpus: str | os.PathLike[str] | None = None, parameter: str = "corpus") -> Corpus:
    """Read a text to tokenize.

    Parameters
    ----------
    corpus : str or path, optional
        A file, which `:field=`, `:format=` and `:encoding=` may follow. The default is WikiText-103's test split, or
        Python's language reference if the hub cannot be reached.
    parameter : str, default "corpus"
        What an error calls the argument.

    Returns
    -------
    Corpus
        Its `name`, its non-blank lines as `text`, their `sha256`, and a `note` unless it is WikiText-103.

    Examples
    --------
    >>> load_corpus("reviews.csv:field=body").text
    'Good\\nBad'
    """
    if corpus is not None:
        if not isinstance(corpus, str | os.PathLike):
            raise TypeError(f"{parameter}: expected the path of a text file or None, got {corpus!r}")
        return _from_file(os.fspath(corpus), parameter)
    if parquet := fetch_from_hub(*WIKITEXT_ON_HUB):
        return _corpus(WIKITEXT, "\n".join(pd.read_parquet(parquet)["text"]), "")

    from pydoc_data.topics import topics

    note = "the text is Python's language reference, because WikiText-103 could not be fetched from the hub"
    return _corpus("Python's language reference", "\n".join(dict.fromkeys(topics.values())), note)


def _corpus(name: str, raw: str, note: str, parameter: str = "corpus") -> Corpus:
    # Not splitlines(): it also breaks at form feeds and U+2028, which are part of the text.
    lines = raw.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    text = "\n".join(line for line in lines if line.strip())
    if not text:
        raise ValueError(f"{parameter}: {name} holds no text")
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Corpus(name, text, digest, "" if digest == _WIKITEXT_SHA256 else note)


def file_and_options(corpus: str) -> tuple[Path, dict[str, str]]:
    """From a text parameter such as `reviews.csv:field=body:encoding=cp1252`."""
    path, *pairs = _OPTION.split(corpus)
    return Path(os.path.expanduser(path)), dict(zip(pairs[::2], pairs[1::2], strict=True))  # noqa: PTH111


def inspect_corpus(corpus: str, parameter: str = "corpus") -> Source:
    """The file's format and encoding, without reading its records."""
    path, options = file_and_options(corpus)
    if path.is_dir():
        raise ValueError(f"{parameter}: {path} is a folder; give one file")
    if not path.exists():
        hint = ". Options are written :field=, :format= and :encoding=" * ("=" in path.name)
        raise FileNotFoundError(f"{parameter}: there is no file {path.absolute()}{hint}")
    with _notebook_errors(corpus, parameter):
        return inspect_all([path], **options)[0]


@contextmanager
def _notebook_errors(corpus: str, parameter: str) -> Iterator[None]:
    """The readers' errors name the options of `kernelproof tokenize`."""
    try:
        yield
    except ValueError as error:
        if option := re.search(r" --(field|format|encoding) ([\w-]+)", message := str(error)):
            message += f". In a notebook, options follow the path: -p {parameter} {corpus}:{option[1]}={option[2]}"
        raise ValueError(f"{parameter}: {message}") from None


def _from_file(corpus: str, parameter: str) -> Corpus:
    source, (path, options) = inspect_corpus(corpus, parameter), file_and_options(corpus)
    with _notebook_errors(corpus, parameter):
        raw = "\n".join(read_documents(source, options.get("field", DEFAULT_FIELD)))
        if source.format == TEXT and "encoding" not in options and "\0" in raw:
            raise ValueError(f"{path} holds NUL characters, so it is binary. If it is text, give --encoding utf-8")
    name = path.name + "".join(f":{key}={value}" for key, value in options.items())
    raw = raw.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON can spell a lone surrogate
    return _corpus(name, raw, f"the text is {name}, not WikiText-103's test split", parameter)


def fetch_from_hub(repo: str, file: str, repo_type: str = "model") -> str | None:
    """The path of the hub's latest file. If the hub does not give it: the cached one, or else None."""
    with suppress(Exception):  # the hub's client passes on the errors of whichever HTTP library it uses
        # One short try first: a download retries for a long time when there is no network.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, repo_type=repo_type), timeout=5)
        return hub.hf_hub_download(repo, file, repo_type=repo_type)
    with suppress(ValueError):  # no valid name on the hub
        if isinstance(cached := hub.try_to_load_from_cache(repo, file, repo_type=repo_type), str):
            return cached
    return None
