"""Texts for the tokenizer's tests."""

import os
from pathlib import Path
from pydoc_data.topics import topics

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
