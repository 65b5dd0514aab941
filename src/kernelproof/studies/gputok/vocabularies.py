"""The vocabularies in use today, each with the library that defines its ids."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from kernelproof._utils.arrays import Device
from kernelproof.bpe import Tokenizer, reference
from kernelproof.bpe.vocab import disk_cache, hub, loading
from kernelproof.lab import Run, style
from kernelproof.lab.datasets import GPT2_ON_HUB, fetch_from_hub
from kernelproof.lab.validation import errors_of
from kernelproof.studies.gputok.design.released import LONGEST_CUT, SEQUENCE_BYTES
from kernelproof.studies.gputok.families import FAMILIES, GPT2_SPLIT, LLAMA_3_SPLIT, Family
from kernelproof.studies.gputok.reference import tiktoken_encoding

R50K, LLAMA, QWEN, ROBERTA, SMOLLM = "r50k_base", "Llama 3", "Qwen", "RoBERTa", "SmolLM2"
PYTHIA, MODERNBERT, OLMO, PHI, WHISPER = "Pythia", "ModernBERT", "OLMo 2", "Phi-4", "Whisper"
DEEPSEEK, TEKKEN, QWEN_3_5, KIMI, FALCON = "DeepSeek V3", "Tekken", "Qwen 3.5", "Kimi K2", "Falcon"
LLAMA_2, MISTRAL, GEMMA = "Llama 2", "Mistral 7B", "Gemma 4"

# By what each needs of a tokenizer.
PLAIN = [R50K, "p50k_base", "cl100k_base", "o200k_base", "o200k_harmony", LLAMA, QWEN, ROBERTA, SMOLLM]
ODD_TOKENS = [PYTHIA, MODERNBERT, OLMO, PHI, WHISPER]  # added tokens that overlap or strip, or an empty token
OWN_SPLIT = [DEEPSEEK, TEKKEN, QWEN_3_5, KIMI, FALCON]
SENTENCEPIECE = [LLAMA_2, MISTRAL, GEMMA]
DEMANDING = [*ODD_TOKENS, *OWN_SPLIT, *SENTENCEPIECE]
ALL = [*PLAIN, *DEMANDING]


@dataclass(eq=False)
class Source:
    """A vocabulary. `library` gives its reference ids."""

    name: str
    library: str
    encoding: tiktoken.Encoding | None = None  # if tiktoken can take it
    pretrained: str | None = None  # without it, `file` is converted from the encoding
    nfc: bool = False
    device: Device = "cpu"
    cut_length: int = SEQUENCE_BYTES  # of GPUTOK's chunks: one value for its release, its rebuild and their models
    note: str = ""  # what it is, if not the publisher's own file
    _loaded: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads its own tokenizers."""
        return vars(replace(self))

    def columns(self) -> dict[str, Any]:
        return {"vocabulary": self.name}

    def loaded(self, make: Callable[["Source"], Any]) -> Any:
        """`make(self)`, once for all the workloads and providers that ask for it."""
        if make not in self._loaded:
            self._loaded[make] = make(self)
        return self._loaded[make]

    @cached_property
    def ours(self) -> Tokenizer:
        return self.load(self.device)

    def load(self, device: Device) -> Tokenizer:
        """From the file that the peers read. The settings beside it would have Llama 2's pipeline rebuilt."""
        if self.encoding is not None and self.library == style.TIKTOKEN:
            return Tokenizer.from_tiktoken(self.encoding, device)
        return Tokenizer.from_pretrained(self.file, device)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """From its own library, with special tokens read as ordinary text."""
        if self.encoding is not None and self.library == style.TIKTOKEN:
            return [self.encoding.encode_ordinary(text) for text in texts]
        rows = self.loaded(Source.load_backend).encode_batch_fast(list(texts), add_special_tokens=False)
        return [row.ids for row in rows]

    def without_specials(self, text: str) -> str:
        """Each library treats special tokens in its own way, so they become line ends."""
        return "\n".join(reference.around(self.ours.special_tokens_set, text)[::2])

    def load_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_file=str(self.file))

    def load_backend(self) -> Any:
        """Hugging Face's library, following the file to the letter."""
        backend = tokenizers.Tokenizer.from_file(str(self.file))
        backend.encode_special_tokens = True
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def file(self) -> Path:
        """Its `tokenizer.json`."""
        if self.encoding is None or self.pretrained is not None:
            return loading.locate(self.pretrained or self.name)
        return _converted(self.encoding, self.nfc, self.name in FAMILIES)

    @cached_property
    def plain_file(self) -> Path:
        """The same without its template, which some libraries refuse."""
        data, removed = self.file.read_bytes(), dict.fromkeys(["post_processor", "padding", "truncation"])

        def write(path: Path) -> None:
            path.write_bytes(json.dumps(json.loads(data) | removed, ensure_ascii=False).encode())

        return _kept(repr(removed).encode() + data, write)


class PaperSource(Source):
    """GPT-2, which each library loads from the model's own files, as in the paper. Its tables name no vocabulary."""

    def columns(self) -> dict[str, Any]:
        return {}

    def load(self, device: Device) -> Tokenizer:
        return Tokenizer.from_pretrained(self.name, device)

    def load_transformers(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.name)

    def load_backend(self) -> Any:
        return self.load_transformers().backend_tokenizer

    @cached_property
    def plain_file(self) -> Path:
        return self.file


def gpt2(run: Run, model: str = GPT2_ON_HUB, cut_length: int | None = None) -> Source:
    cut_length = SEQUENCE_BYTES if cut_length is None else cut_length
    if not 1 <= cut_length <= LONGEST_CUT:
        raise ValueError(f"cut_length: expected 1 to {LONGEST_CUT:,} bytes, to fit in shared memory, got {cut_length}")
    if cut_length != SEQUENCE_BYTES:
        run.depart(f"GPUTOK's design is changed: it cuts every {cut_length:,} bytes, not {SEQUENCE_BYTES:,}")
    with errors_of("model"):
        loading.locate(model)  # has the clearer error for a model that cannot be had
        encoding = tiktoken_encoding(model)
    return PaperSource(model, style.TIKTOKEN, encoding, model, device=run.device, cut_length=cut_length)


def find(name: str, rank_files: str | os.PathLike[str] | None = None) -> Source:
    """One of FAMILIES, an encoding of tiktoken's, a hub name or a folder. A copy in `rank_files` saves a download."""
    if name == R50K:
        return Source(name, style.TIKTOKEN, tiktoken_encoding(), GPT2_ON_HUB)
    if name in tiktoken.list_encoding_names():
        return Source(name, style.TIKTOKEN, tiktoken.get_encoding(name))
    family = FAMILIES.get(name) or Family(name)
    if copy := _copy_of(name, rank_files):
        note = file.read_text("utf-8").strip() if (file := copy.with_suffix(".note")).exists() else ""
        return replace(_from_ranks(name, copy) if family.pattern else _pretrained(name, str(copy)), note=note)
    if family.hub_file == hub.FILE_NAME:
        return _pretrained(name, family.hub_name)
    if (fetched := fetch_from_hub(family.hub_name, family.hub_file)) is None:
        raise ValueError(f"the hub did not give {family.hub_name}'s {family.hub_file}")
    return _from_ranks(name, Path(fetched))


def _copy_of(name: str, rank_files: str | os.PathLike[str] | None) -> Path | None:
    if rank_files is None or name not in FAMILIES or not FAMILIES[name].copy:
        return None
    return path if (path := Path(rank_files, FAMILIES[name].copy).expanduser()).exists() else None


def _pretrained(name: str, pretrained: str) -> Source:
    loading.locate(pretrained)  # fails here if it cannot be had
    return Source(name, style.HUGGING_FACE, pretrained=pretrained)


def _from_ranks(name: str, file: Path) -> Source:
    family, ranks = FAMILIES[name], loading.read_ranks(file.read_bytes())
    first = 0 if min(ranks.values(), default=0) else len(ranks)  # Tekken's special tokens come before its ranks
    numbered = {token: first + place for place, token in enumerate(family.specials)}
    encoding = tiktoken.Encoding(name, pat_str=family.pattern, mergeable_ranks=ranks, special_tokens=numbered)
    return Source(name, style.HUGGING_FACE if name == QWEN else style.TIKTOKEN, encoding, nfc=name == QWEN)


def available(
    run: Run, given: Sequence[str], usual: Sequence[str], rank_files: str | None, *, required: bool = True
) -> list[Source]:
    """Those `given`, which must all load. Without any, the `usual` ones, less those that cannot be fetched."""
    if isinstance(given, str):
        raise ValueError(f"vocabularies: expected a list of names, got {given!r}")
    if rank_files is not None and not Path(rank_files).expanduser().is_dir():
        raise ValueError(f"rank_files: there is no folder {rank_files}")
    if rank_files is not None and not any(_copy_of(name, rank_files) for name in FAMILIES):
        copies = ", ".join(family.copy for family in FAMILIES.values() if family.copy)
        raise ValueError(f"rank_files: the folder {rank_files} holds none of {copies}")
    sources = []
    for name in dict.fromkeys(given or usual):
        try:
            sources.append(source := replace(find(name, rank_files), device=run.device))
            run.fall_back(name, source.note and f"{name} is {source.note}")
        except (OSError, ValueError) as error:
            if copy := _copy_of(name, rank_files):
                raise ValueError(f"rank_files: {name} cannot be loaded from {copy.name}: {error}") from None
            if given:
                raise ValueError(f"vocabularies: {name} cannot be loaded: {error}") from None
            wanted = (family.hub_name, family.hub_file) if (family := FAMILIES.get(name)) else ()
            run.fall_back(name, f"{name} could not be fetched, and is left out", wanted)
    if required and not sources:
        raise ValueError(f"vocabularies: none of {list(usual)} could be fetched")
    return sources


def _converted(encoding: tiktoken.Encoding, nfc: bool, with_specials: bool) -> Path:
    """By transformers' converter. Special tokens that lie among the ranks, as in p50k, are always kept."""
    # Hugging Face's engine reads cl100k's possessive repeats differently, so they get Llama 3's spelling.
    ranks, regex = encoding._mergeable_ranks, LLAMA_3_SPLIT if encoding.name == "cl100k_base" else encoding._pat_str
    last_rank = max(ranks.values())
    inner = {token.encode(): id_ for token, id_ in encoding._special_tokens.items() if id_ < last_rank}
    specials = list(encoding._special_tokens) if with_specials else [token.decode() for token in inner]

    def write(path: Path) -> None:
        from transformers.convert_slow_tokenizer import TikTokenConverter

        class Converter(TikTokenConverter):
            load_tiktoken_bpe = staticmethod(lambda _: ranks | inner)

        backend = Converter(None, regex, extra_special_tokens=specials).converted()
        if regex in (r50k_pat_str, GPT2_SPLIT):
            backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        if nfc:  # as Qwen's own file has it
            backend.normalizer, backend.model.ignore_merges = tokenizers.normalizers.NFC(), False
        backend.save(str(path), pretty=False)

    return _kept(repr((ranks, regex, specials, nfc)).encode(), write)


def _kept(key: bytes, write: Callable[[Path], object]) -> Path:
    path = disk_cache.folder() / "converted" / f"{hashlib.sha256(key).hexdigest()}.json"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(written := Path(scratch, path.name))
            written.replace(path)
    return path
