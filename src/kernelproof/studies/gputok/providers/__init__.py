"""Every tokenizer that the notebooks compare."""

from kernelproof.studies.gputok.providers.accelerated import Accelerated, Wrapped
from kernelproof.studies.gputok.providers.base import PAD_ID, Ours, OursToList, TokenizerProvider, Transformers, Yours
from kernelproof.studies.gputok.providers.paper import (
    AS_RETURNED,
    AUTHORS_BASELINE,
    DESIGN_SHIFT,
    Design,
    Release,
    ReleasedRule,
    Unsplit,
)
from kernelproof.studies.gputok.providers.peers import (
    Fastokens,
    Gigatoken,
    GigatokenPadded,
    Tiktoken,
    TiktokenAsPublished,
    TiktokenToArray,
    Tokenizers,
    Tokenizers1,
    Tokenizers1InProcess,
    TokTier,
)
from kernelproof.studies.gputok.providers.shards import GigatokenInParts, GigatokenWholeFile, OursToShards, ShardWriter

__all__ = [
    "AS_RETURNED",
    "AUTHORS_BASELINE",
    "DESIGN_SHIFT",
    "PAD_ID",
    "Accelerated",
    "Design",
    "Fastokens",
    "Gigatoken",
    "GigatokenInParts",
    "GigatokenPadded",
    "GigatokenWholeFile",
    "Ours",
    "OursToList",
    "OursToShards",
    "Release",
    "ReleasedRule",
    "ShardWriter",
    "Tiktoken",
    "TiktokenAsPublished",
    "TiktokenToArray",
    "TokTier",
    "TokenizerProvider",
    "Tokenizers",
    "Tokenizers1",
    "Tokenizers1InProcess",
    "Transformers",
    "Unsplit",
    "Wrapped",
    "Yours",
]
