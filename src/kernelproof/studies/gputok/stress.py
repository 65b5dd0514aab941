"""Texts built to break a tokenizer's split, for any of the supported patterns."""

import inspect
import random
from collections.abc import Sequence
from importlib import import_module

from kernelproof.bpe.pretokenize.unicode import CODE_POINTS

# Each character or word that some pattern, or NFC, treats in its own way, in every length that UTF-8 has.
_FRAGMENTS = [
    *"'''    \n\n\r\t\x0b\x1c\x00\x04\x13sSdDtTmMlLaAxX0123!?./-<|=",
    *["'s", "'S", "'re", "'VE", "'lL", "\r\n", "the", " of", "The", "HTTP", "ing", "2026", " responsibilities"],
    *"\x85\xa0éÉßǅʰſ\u212a²Жж٣\u2003\u2028\u3000水火の—’Ⅷ\ufeff\U00010400\U00010428\U0001d7ce\U00011de0🙂\U00040000",
    *"e\u0301\u0323\u0308\u0338\u0344\u093c\u0915\u0958\u0f73\u212b\u1100\u1161\u11a8가\U0001d15e\u1ab5\u1df6",
    *[" việc", " Việt", "ılmaktadır", "ทั้ง", "中华人民共和国", " \u0645\u06cc\u200c"],
    # SentencePiece's space, and what its byte tokens look like
    *["▁", "▁▁", "▁the", "  ", "\n\n", "> </", "<0x41>", "\ufffd"],
    # Both sides of the edges of Han and kana, and those of their characters that are marks, numbers or symbols
    *"\u4dff一龥\u9fa6\u303f\u3040\u3099゠・ーヿ\u3100々〇⺀\U00020000",
    *"$+^`~_#，¿€©\u200b",  # punctuation and symbols, and a character that is neither
    *"мв¼ü",  # each has a byte that is a digit in the byte-level alphabet
]
# What a run is made of, and what may come before and after it: these decide how all of it splits.
_RUNS = [
    "7",
    "٣",
    "12²",
    " ",
    "\n",
    " \n",
    "\t\u3000",
    "\u0301",
    "\u0323\u0301",
    "A",
    "ʰ",
    "Aʰ",
    "aB",
    "水",
    "/",
    "!\n",
    "\x04",
    "▁",
    " ▁",
    "\t",
    "=",
    "のー",
    "м1",
    "\U00040000",
]
_ENDS = ["", "a", "B", "1", " ", "\n", "!", "'s", "\u0301"]


def random_strings(seed: int, count: int, extra: Sequence[str] = ()) -> list[str]:
    """Each draws on a few fragments only, so that rare neighbours meet often."""
    rng, fragments = random.Random(seed), [*_FRAGMENTS, *extra]
    sizes = rng.choices([0, 1, 2, 3, 5, 10, 30, 100], k=count)
    return ["".join(rng.choices(rng.sample(fragments, rng.choice([2, 4, 8, 60])), k=size)) for size in sizes]


def around_tokens(seed: int, count: int, tokens: Sequence[str]) -> list[str]:
    """Added tokens, whole and in part, between white space that they may strip and words that they may touch."""
    rng, between = random.Random(seed), [*"   \n\n\t\u3000▁a_7.\u0338", "e\u0301", "  ", " the"]

    def text() -> str:
        few = rng.choices(tokens, k=2)
        return "".join(rng.choices([*few, *few, few[0][:-1], few[1][1:], *rng.sample(between, 4)], k=rng.randint(1, 9)))

    return [text() for _ in range(count)]


def long_runs(seed: int, size: int) -> list[str]:
    """Runs of digits, white space, marks and mixed case, each of up to about `size` bytes."""
    rng = random.Random(seed)

    def run(unit: str) -> str:
        return rng.choice(_ENDS) + unit * (rng.randint(size // 2, size) // len(unit.encode())) + rng.choice(_ENDS)

    return [*map(run, _RUNS), "".join(map(run, rng.choices(_RUNS, k=6)))]


def code_points(codes: Sequence[int]) -> list[str]:
    """Each in contexts that tell apart all that any pattern does, a few hundred to a text. Surrogates are left out."""
    characters = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    return [
        "".join(f"a{c}The{c}'s  {c}123{c}.\n" for c in characters[first : first + 512])
        for first in range(0, len(characters), 512)
    ]


def mixture(seed: int, strings: int, step: int) -> tuple[str, ...]:
    """Random strings, long runs, and one in every `step` code points."""
    codes = range(seed % step, CODE_POINTS, step)
    return *random_strings(seed, strings), *long_runs(seed, 10_000), *code_points(codes)


def source_code(files: int = 8) -> str:
    """From Python's standard library."""
    modules = "argparse", "difflib", "pydoc", "typing", "inspect", "tarfile", "_pydecimal", "doctest"
    return "".join(inspect.getsource(import_module(name)) for name in modules[:files])
