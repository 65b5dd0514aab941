"""Texts for the tokenizer's tests."""

import os
import random
from pathlib import Path
from pydoc_data.topics import topics

from kernelproof.studies.gputok import stress

GPT2 = "openai-community/gpt2"
END = "<|endoftext|>"
MANUAL = "\n".join(dict.fromkeys(topics.values()))

# Every file in this folder is checked against tiktoken too.
CORPORA = sorted(Path(folder).iterdir()) if (folder := os.environ.get("KERNELPROOF_TEST_TEXTS")) else []

# Each character or word that the split treats in its own way, in every length that UTF-8 has.
FRAGMENTS = [
    *"'''   \n\n\t\r\x0b\x1c\x00\x7fstmdrvelS01!?.<|-",
    *["'s", "'re", "'ve", "'ll", "the", " of", "ing", "aa", END, END[:-1], " responsibilities"],
    *"\x85\xa0é²\u0301Ж٣\u2003\u3000水ひらカ—’Ⅷ\ufeff\U00010400\U0001d7ce🙂",
]


def random_text(rng, fragments):
    return "".join(rng.choices(rng.sample(FRAGMENTS, rng.randint(2, len(FRAGMENTS))), k=fragments))


def with_added_tokens(vocabulary, count):
    """Those that are not special are few beside the reserved special ones, so they are drawn apart."""
    rng = random.Random(0)
    kinds = [[token.content for token in vocabulary.added if token.special == kind] for kind in (True, False)]
    tokens = [token for kind in kinds if kind for token in rng.choices(kind, k=20) + kind[:3] + kind[-3:]]
    tokens += [token for token in kinds[1] if not token.strip("▁ \n\t")][::4]
    fragments = [*tokens, *(token[:-1] for token in tokens), "\u0338"]
    return stress.random_strings(1, count, fragments) + stress.around_tokens(0, count, tokens)


def rows_to_decode(tok, source):
    """Real ids, and ids at random, which break characters and put byte tokens side by side."""
    rows, rng = source.ids([MANUAL[:2000], *with_added_tokens(tok.vocabulary, 200)]), random.Random(0)
    ids = sorted(tok.vocabulary.bytes_of)
    pools = ids, ids[:300], [*ids[:5], *ids[-5:], *rows[0][:20], *(token.id for token in tok.vocabulary.added[:50])]
    return rows + [rng.choices(pool, k=size) for pool in pools for size in (1, 2, 3, 12) * 50]
