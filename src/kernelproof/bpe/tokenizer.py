"""The public tokenizer: how it is loaded and pickled. `encoding.py` and `decoding.py` have its other methods."""

import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch

from kernelproof._utils.arrays import Device
from kernelproof._utils.validation import check_flag
from kernelproof.bpe.conventions import checked, usual
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.decoding import UnknownTokenError
from kernelproof.bpe.encoding import Encoding
from kernelproof.bpe.transformers import auto_tokenizer, lacking
from kernelproof.bpe.transformers.settings import refuse_unknown
from kernelproof.bpe.vocab import hub, loading, pickles
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu.device import resolve_device, start_early

if TYPE_CHECKING:
    import tiktoken

_FIELDS = ("vocabulary", "conventions", "name", "device")


class Tokenizer(Encoding):
    """BPE on the GPU, with tiktoken's methods and transformers' call.

    Load one with `from_pretrained`, `from_tiktoken` or `from_rank_file`. Its ids, and the behaviour of `encode` and
    `decode`, are those of the library that the vocabulary came from. A text is a `str`, or UTF-8 as `bytes` or a uint8
    array on the host or the GPU.

    Parameters
    ----------
    vocabulary : Vocabulary
        Such as another tokenizer's `vocabulary`, whose template and settings are not copied.
    device : str, int or torch.device, optional
        By default the GPU if there is one. The CPU runs the reference implementation.

    Attributes
    ----------
    device : torch.device
    name : str
        The name or path that it was loaded from.
    pad_token, eos_token, padding_side, model_max_length, ...
        transformers' settings, which can be assigned. A bad value or an unknown name raises.

    Examples
    --------
    >>> from kernelproof import Tokenizer
    >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
    >>> tok.encode("Hello world")
    [15496, 995]
    >>> tok.decode([15496, 995])
    'Hello world'
    """

    def __init__(self, vocabulary: Vocabulary, device: Device = None) -> None:
        self.vocabulary = vocabulary
        self.name = ""
        self._special_tokens = frozenset(vocabulary.special_tokens)
        self.conventions = usual(self._special_tokens)
        self.device = resolve_device(device)
        self._encoder = GpuEncoder(vocabulary, self.device) if self.device.type == "cuda" else CpuEncoder(vocabulary)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], device: Device = None, **settings: Any) -> Self:
        """Load a model's tokenizer, as transformers' `AutoTokenizer` does.

        Parameters
        ----------
        name : str or path
            A name on the hub, or a folder. A `tokenizer.json`, `tekken.json` or SentencePiece `tokenizer.model` alone
            gives the ids of its own library.
        device : str, int or torch.device, optional
            By default the GPU if there is one.
        **settings
            Attributes such as `padding_side`; transformers' `add_prefix_space`, `add_bos_token`, `add_eos_token`,
            `legacy` and `fix_mistral_regex`; or the hub's `revision`, `token`, `cache_dir` and `local_files_only`.

        Returns
        -------
        Tokenizer
            Its `encode` and `decode` are transformers'.

        Raises
        ------
        ValueError
            If a file cannot be had, or uses an unsupported feature that would change the ids.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
        >>> tok.pad_token_id
        50256
        """
        hub_options = {option: settings.pop(option) for option in hub.OPTIONS if option in settings}
        options = {option: settings.pop(option) for option in auto_tokenizer.OPTIONS if option in settings}
        for option, value in options.items():
            check_flag(option, False if value is None else value)
        refuse_unknown(settings, TypeError)
        settings = {setting: checked(setting, value) for setting, value in settings.items()}
        start_early(device)
        vocabulary, conventions = loading.with_conventions(name, settings | options, **hub_options)
        if (wanted := options.get("add_prefix_space")) is not None and wanted == (vocabulary.prefix == "never"):
            warnings.warn(f"add_prefix_space has no effect on {name}, here or in transformers", stacklevel=2)
        tokenizer = cls(vocabulary, device)
        tokenizer.conventions, tokenizer.name = conventions, os.fspath(name)
        for setting, value in settings.items():
            setattr(tokenizer, setting, value)
        return tokenizer

    @classmethod
    def from_tiktoken(cls, encoding: "tiktoken.Encoding | str", device: Device = None) -> Self:
        """Load one of tiktoken's encodings.

        Parameters
        ----------
        encoding : tiktoken.Encoding or str
            An encoding, or a name such as "o200k_base".
        device : str, int or torch.device, optional
            By default the GPU if there is one.

        Returns
        -------
        Tokenizer
            Its `encode` and `decode` are tiktoken's.

        Examples
        --------
        >>> import tiktoken
        >>> from tiktoken_ext.openai_public import r50k_pat_str
        >>> ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
        >>> encoding = tiktoken.Encoding("tiny", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
        >>> Tokenizer.from_tiktoken(encoding).encode("abc")
        [256, 99]
        """
        start_early(device)
        tokenizer = cls(loading.from_tiktoken(encoding), device)
        tokenizer.name = encoding if isinstance(encoding, str) else encoding.name
        return tokenizer

    @classmethod
    def from_rank_file(
        cls,
        path: str | os.PathLike[str],
        pattern: str,
        special_tokens: Mapping[str, int] | None = None,
        *,
        nfc: bool = False,
        device: Device = None,
    ) -> Self:
        r"""Load a rank file in tiktoken's format.

        Parameters
        ----------
        path : str or path
            Each line holds a token in base64 and its rank.
        pattern : str
            The pre-tokenizer's regular expression, or its name, such as "gpt2", "cl100k", "o200k", "llama3" or "qwen".
        special_tokens : mapping of str to int, optional
            The id of each special token.
        nfc : bool, default False
            Whether to normalize texts to NFC, as Qwen does.
        device : str, int or torch.device, optional
            By default the GPU if there is one.

        Returns
        -------
        Tokenizer
            Its `encode` and `decode` are tiktoken's.

        Examples
        --------
        >>> from base64 import b64encode
        >>> from pathlib import Path
        >>> tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
        >>> lines = [b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens)]
        >>> _ = Path("tiny.tiktoken").write_bytes(b"".join(lines))
        >>> Tokenizer.from_rank_file("tiny.tiktoken", "gpt2").encode("abc")
        [256, 99]
        """
        start_early(device)
        tokenizer = cls(loading.from_rank_file(path, pattern, special_tokens, nfc), device)
        tokenizer.name = os.fspath(path)
        return tokenizer

    def __reduce__(self) -> tuple[type[Self], tuple[Vocabulary, torch.device], dict[str, Any]]:
        return type(self), (self.vocabulary, self.device), pickles.state_of(self.conventions, self.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.conventions, self.name = pickles.restore(state, self.vocabulary)

    def __setattr__(self, name: str, value: Any) -> None:
        """`tok.add_eos_token = True`, or a misspelt setting, would otherwise be kept and have no effect."""
        if type(self) is Tokenizer and not (name in _FIELDS or name.startswith("_") or hasattr(Tokenizer, name)):
            refuse_unknown([name], AttributeError)
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # or any misspelt name would pass

        def __getattr__(self, name: str) -> Any:
            if name in lacking.NAMES:
                raise AttributeError(lacking.advice(name))
            return object.__getattribute__(self, name)  # for Python's own error

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.n_vocab:,} tokens on {self.device}>"

    def __len__(self) -> int:
        return self.n_vocab

    @cached_property
    def n_vocab(self) -> int:
        """The highest id plus one."""
        return self.max_token_value + 1

    @property
    def max_token_value(self) -> int:
        """The highest id, added tokens included."""
        return self.vocabulary.max_id

    @property
    def special_tokens_set(self) -> set[str]:
        """The text of each special token."""
        return set(self._special_tokens)

    @property
    def eot_token(self) -> int:
        """The id of `<|endoftext|>`, or else of `eos_token`."""
        if (id_ := self.vocabulary.special_tokens.get("<|endoftext|>", self.eos_token_id)) is None:
            raise UnknownTokenError("this vocabulary has neither <|endoftext|> nor an eos_token")
        return int(id_)

    def token_byte_values(self) -> list[bytes]:
        """The bytes of every token but the added ones, sorted."""
        return sorted([*self.vocabulary.ranks, *self.vocabulary.spare.values()])
