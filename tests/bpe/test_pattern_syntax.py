"""Random patterns and every Unicode class, against tiktoken and tokenizers."""

import random
import string
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import probe_unicode
import pytest
import random_patterns
from marks import thorough
from probe_unicode import EVERY_CHARACTER, by_oniguruma, by_step, by_tiktoken
from random_patterns import byte_level, sizes_by_tiktoken, sizes_by_tokenizers, split
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from kernelproof.bpe.pretokenize import patterns, syntax, unicode
from kernelproof.bpe.pretokenize.charset import CharSet
from kernelproof.bpe.pretokenize.syntax import Dialect
from kernelproof.bpe.vocab import disk_cache

ENGINES = {Dialect.TIKTOKEN: by_tiktoken, Dialect.ONIGURUMA: by_oniguruma}
PROPERTIES = [*(name for name in unicode._lines() if name.isalnum()), *(n for names in unicode._GROUPS for n in names)]
ESCAPES = [*(rf"\{letter}" for letter in "dDhHsSwW"), r"[\w]", r"[^\W]", ".", r"\p{Any}", r"\p{Assigned}", r"\P{ASCII}"]


@pytest.fixture(autouse=True)
def nothing_cached(monkeypatch):
    monkeypatch.setattr(disk_cache, "cached", lambda key, build: build())


def agrees(spelling, texts, library):
    """False if either side refuses it. Otherwise `re`, the automaton and its cuts all give the library's pieces."""
    try:
        pattern = patterns.find(spelling)
    except ValueError:
        return False
    try:
        expected = library(texts)
    except BaseException as error:  # a panic in Rust is no Exception
        if "retry-limit-in-match" in str(error) or "target of repeat operator is invalid" in str(error).lower():
            return False
        raise
    for text, sizes in zip(texts, expected, strict=True):
        assert list(map(len, pattern.splitter.pieces(text))) == sizes, ascii((spelling, text))
        assert np.diff([*pattern.automaton.piece_starts(text), len(text.encode())]).tolist() == sizes, ascii(
            (spelling, text)
        )
    codes = (np.array(list(map(ord, text))) for text in texts[:10])
    places = (np.flatnonzero(pattern.automaton.separates(each))[:2] + 1 for each in codes)
    parts = [
        part for text, row in zip(texts, places, strict=False) for at in row for part in (text, text[:at], text[at:])
    ]
    sizes = library(parts) if parts else []
    assert sizes[::3] == [first + second for first, second in zip(sizes[1::3], sizes[2::3], strict=True)], spelling
    return True


def agrees_with_tokenizers(steps, texts):
    return agrees(patterns.of_steps(steps), texts, lambda some: sizes_by_tokenizers(steps, some))


def agrees_with_tiktoken(regex, texts):
    return agrees(regex, texts, lambda some: sizes_by_tiktoken(regex, some))


@pytest.mark.parametrize("seeds", [range(150), thorough(range(1000, 4000))], ids=["some", "many"])
def test_random_steps(seeds):
    compiled = [
        agrees_with_tokenizers(random_patterns.steps(rng), random_patterns.texts(rng, 40))
        for rng in map(random.Random, seeds)
    ]
    assert np.mean(compiled) > 0.75


@pytest.mark.parametrize("seeds", [range(100), thorough(range(1000, 4000))], ids=["some", "many"])
def test_random_regexes_of_tiktoken(seeds):
    compiled = [
        agrees_with_tiktoken(random_patterns.regex(rng) + r"|[\s\S]", random_patterns.texts(rng, 40))
        for rng in map(random.Random, seeds)
    ]
    assert np.mean(compiled) > 0.65


@pytest.mark.thorough
def test_repeats_of_repeats():
    """Both engines rewrite these."""
    repeats = list(map("".join, product(["?", "*", "+", "{2}", "{1,2}", "{0,2}", "{2,}"], ["", "?", "+"])))
    texts = ["a" * count + end for count in range(1, 8) for end in ("", "b")]
    regexes = [f"(?:a{inner}){outer}{end}" for inner, outer, end in product(repeats, repeats, ["", "a", "ab"])]
    assert np.mean([agrees_with_tokenizers([split(regex), byte_level()], texts) for regex in regexes]) > 0.5
    assert np.mean([agrees_with_tiktoken(regex + r"[ab]|[\s\S]", texts) for regex in regexes]) > 0.5


def members(chars, text):
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    return codes[chars.holds(codes)].tobytes().decode("utf-32-le")


def around_edges(chars):
    codes = sorted({code for edge in chars.edges for code in (edge - 1, edge)})
    return "".join(chr(code) for code in codes if 0 <= code < 0xD800 or 0xE000 <= code < unicode.CODE_POINTS)


@pytest.mark.parametrize("everything", [False, thorough(True)])
@pytest.mark.parametrize("dialect", Dialect)
def test_classes(dialect, everything):
    """CI tries each name on both sides of every edge of its class, and the widest classes on the first plane."""
    tried = set()
    for regex in *ESCAPES, *(rf"\p{{{name}}}" for name in PROPERTIES):
        chars = syntax.parse(regex, dialect)
        text = around_edges(chars) + EVERY_CHARACTER[: 0xF800 if regex in (r"\w", r"\p{l}", r"\p{cn}") else 0x100]
        text = EVERY_CHARACTER if everything and chars not in tried else text
        assert members(chars, text) == ENGINES[dialect](regex, text), regex
        tried.add(chars)


@pytest.mark.parametrize("dialect", Dialect)
def test_every_ascii_character_bare_and_escaped(dialect):
    text, compared = EVERY_CHARACTER[:0x100], 0
    for char, form in product(string.printable, ["{}", r"\{}", "[{}a]", "[a{}]", r"[a\{}]", "[^{}a]", "[!{}z]"]):
        with suppress(syntax.UnsupportedError):
            if isinstance(chars := syntax.parse(regex := form.format(char), dialect), CharSet):
                assert members(chars, text) == ENGINES[dialect](regex, text), regex
                compared += 1
    assert compared > 550


@pytest.mark.parametrize("step", [29, thorough(1)])
def test_case_folding(step):
    cased = by_tiktoken(r"(?i:[\p{Changes_When_Casemapped}\p{Changes_When_Casefolded}])")
    for char, dialect in product(cased[::step] + "ksιµǅ", Dialect):
        if dialect is Dialect.TIKTOKEN or char not in unicode.long_folds():
            regex = rf"(?i:\x{{{ord(char):X}}})"
            assert members(syntax.parse(regex, dialect), cased) == ENGINES[dialect](regex, cased), regex
    for char in cased[::step] + "ßﬆ":
        matches_several = sizes_by_tokenizers([split(f"(?i:{char})")], [char.casefold() * 2])[0][0] > 1
        assert matches_several == (char in unicode.long_folds()), ascii(char)


@pytest.mark.parametrize(
    ("name", "step"), [("numeric", pre_tokenizers.Digits(True)), ("punctuation", pre_tokenizers.Punctuation())]
)
def test_what_the_steps_split_at(name, step):
    text = around_edges(unicode.named(name) | unicode.named("N") | unicode.named("P")) + around_edges(
        unicode.named(name)
    )
    assert members(unicode.named(name), text) == by_step(step, text)


def test_what_a_single_word_may_not_touch():
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([AddedToken("<x>", single_word=True)])
    text = around_edges(unicode.named("word"))
    assert members(unicode.named("word"), text) == "".join(c for c in text if 1 not in tokenizer.encode(f"<x>{c}").ids)


@pytest.mark.thorough
def test_the_data_is_what_the_libraries_say_of_every_code_point(tmp_path):
    probe_unicode.main(tmp_path / "classes.txt")
    assert (tmp_path / "classes.txt").read_bytes() == Path(unicode.__file__).with_name(
        "unicode_classes.txt"
    ).read_bytes()
