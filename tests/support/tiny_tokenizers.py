"""Small random tokenizers with every way of preparing a text, in Hugging Face's library and as our vocabularies."""

import random

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from kernelproof.bpe.vocab import loading

# Few characters, so that tokens meet and overlap. The last ones get no token of their own in a SentencePiece model.
LETTERS = [
    "a",
    "b",
    "c",
    " ",
    " ",
    " ",
    "\n",
    "é",
    "水",
    "▁",
    "_",
    "<",
    ">",
    "=",
    "1",
    "\u2003",
    "e",
    "\u0301",
    "\u0338",
    "🙂",
    "\t",
]
WITHOUT_TOKEN = 4
BYTE_LEVEL = "plain", "NFC", "prefix space", "NFC and prefix space", "unsplit"
METASPACE = "first", "always", "never", "split", "Prepend", "Replace", "NFC and Replace"


def random_text(rng, size, extras=()):
    return "".join(rng.choice(extras) if extras and rng.random() < 0.2 else rng.choice(LETTERS) for _ in range(size))


def build(kind, seed, added=6):
    """Hugging Face's tokenizer, and ours from its file."""
    rng = random.Random(f"{kind} {seed}")
    theirs = _byte_level(kind, rng) if kind in BYTE_LEVEL else _metaspace(kind, rng)
    contents = {random_text(rng, rng.choice([1, 2, 2, 3, 3, 5])) for _ in range(added)}
    contents |= set(rng.choices(["  ", "   ", "aa", "▁▁", "ab" * 50], k=min(added, 2)))
    normalize = theirs.normalizer.normalize_str if theirs.normalizer else str
    for content in {normalize(content): content for content in sorted(contents)}.values():
        flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized", "special")}
        if content.isspace():
            flags |= {"lstrip": False, "rstrip": False}
        theirs.add_tokens([AddedToken(content, **flags)])
    return theirs, loading.from_backend(theirs.to_str())


def _merges(rng, tokens, alphabet):
    """Partly out of order, as in the files that are converted from SentencePiece's."""
    pool, merges = list(alphabet), []
    for _ in range(120):
        left, right = (rng.choice(pool if rng.random() < 0.5 else alphabet) for _ in range(2))
        if (left, right) not in merges and len(left + right) < 12:
            merges.append((left, right))
            pool.append(left + right)
    for _ in range(10):
        merges.insert(rng.randrange(len(merges)), merges.pop(rng.randrange(len(merges))))
    return {token: id_ for id_, token in enumerate(dict.fromkeys([*tokens, *pool]))}, merges


def _byte_level(kind, rng):
    spelt = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("".join(LETTERS))[0][0]
    vocab, merges = _merges(rng, sorted(pre_tokenizers.ByteLevel.alphabet()), list(spelt))
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space="prefix" in kind, use_regex=kind != "unsplit")
    theirs.post_processor = processors.ByteLevel(trim_offsets=False)
    theirs.decoder = tokenizers.decoders.ByteLevel()
    if "NFC" in kind:
        theirs.normalizer = normalizers.NFC()
    return theirs


def _metaspace(kind, rng):
    alphabet = [letter.replace(" ", "▁") for letter in LETTERS[:-WITHOUT_TOKEN]]
    vocab, merges = _merges(rng, [f"<0x{byte:02X}>" for byte in range(256)], alphabet)
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    if "Replace" in kind or kind == "Prepend":
        first = [normalizers.NFC()] * ("NFC" in kind) + [normalizers.Prepend("▁")] * (kind == "Prepend")
        theirs.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    else:
        scheme = "always" if kind == "split" else kind
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=kind == "split")
    return theirs
