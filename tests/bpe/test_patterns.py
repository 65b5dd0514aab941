"""A vocabulary's own pre-tokenizer is compiled at load, and the CPU and the kernels split as its library does."""

import functools
import pickle
import random
import re
import time
from itertools import accumulate, pairwise

import llama_cpp
import numpy as np
import pytest
import random_patterns
import tiktoken
from marks import thorough
from random_patterns import byte_level, split
from samples import MANUAL

from kernelproof import Tokenizer
from kernelproof.bpe import reference
from kernelproof.bpe.pretokenize import dfa, patterns, steps
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok import stress

BYTES = {bytes([byte]): byte for byte in range(256)}
KNOWN = {name: pattern.regex for name, pattern in patterns.known().items()}
DIGITS, EACH_DIGIT = ({"type": "Digits", "individual_digits": each} for each in (False, True))
PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}


def splits(*regexes):
    return [*map(split, regexes), byte_level()]


FAMILIES = {
    "DeepSeek V3": splits(
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "Falcon": [PUNCTUATION, byte_level(True), DIGITS, split("[0-9][0-9][0-9]")],
    "Kimi K2": splits(KNOWN["kimi"]),
    "Tekken": splits(KNOWN["tekken"]),
    "Qwen 3.5": splits(KNOWN["qwen"].replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")),
    "StarCoder": [EACH_DIGIT, byte_level(True)],
    "OLMo 2": [split(KNOWN["llama3"], "Removed", invert=True), byte_level()],
    "BLOOM": splits(r" ?[^(\s|[.,!?…。，、।۔،])]+"),
    "cl100k in a tokenizer.json": splits(KNOWN["cl100k"]),
    "digits grouped from the right": splits(r"\d{1,3}(?=(?:\d{3})*\b)", KNOWN["o200k"]),
    "white space at a line's end": splits(r"\s?\p{L}+", r"\s+$"),
}
IN_CI = "DeepSeek V3", "Falcon", "Kimi K2"
EACH_FAMILY = [name if name in IN_CI else thorough(name) for name in FAMILIES]


def find(pre_tokenizers):
    return patterns.find(patterns.of_steps(pre_tokenizers))


def pieces_by_tokenizers(pre_tokenizers, texts):
    sizes = random_patterns.sizes_by_tokenizers(pre_tokenizers, texts)
    return [
        [data[start:end] for start, end in pairwise(accumulate(row, initial=0))]
        for data, row in zip(map(str.encode, texts), sizes, strict=True)
    ]


def revealing(pre_tokenizers, texts):
    """A vocabulary that merges any two neighbouring bytes of the texts, and the ids of the library's pieces."""
    pairs = sorted({bytes(pair) for text in texts for pair in pairwise(text.encode())})
    random.Random(0).shuffle(pairs)
    ranks = BYTES | {pair: rank for rank, pair in enumerate(pairs, 256)}
    merge = tiktoken.Encoding("pairs", pat_str=".", mergeable_ranks=ranks, special_tokens={})._encode_single_piece
    ids = [[id_ for piece in row for id_ in merge(piece)] for row in pieces_by_tokenizers(pre_tokenizers, texts)]
    return Vocabulary(ranks, {}, pattern=patterns.of_steps(pre_tokenizers)), ids


@functools.cache
def case(name):
    texts = [*stress.random_strings(0, 400), *stress.long_runs(0, 9000), MANUAL[:9000], "a²é乲" * 1500]
    return texts, *revealing(FAMILIES[name], texts)


@pytest.mark.parametrize("name", EACH_FAMILY)
def test_a_family_splits_as_its_library(make_tokenizer, name):
    texts, vocabulary, ids = case(name)
    assert make_tokenizer(vocabulary).encode_batch(texts) == ids


@pytest.mark.parametrize(
    "pre_tokenizers",
    [
        pytest.param([byte_level(), split("...")], id="bytes in threes from the start"),
        thorough(splits(r"(?=(?:...)*$)", r"^\w|(?<=é)\b\s")),
        thorough([split(r"[^\n]*[^a]\n", "MergedWithNext"), byte_level(), split("Ã", "MergedWithPrevious", True)]),
        thorough([split("", kind="String"), byte_level()]),
    ],
)
def test_states_that_a_tile_cannot_know(make_tokenizer, pre_tokenizers):
    texts = ["".join(random.Random(size).choices("abé水🙂 ", k=size)) + end for size in (1, 9000) for end in ("", "\n")]
    vocabulary, ids = revealing(pre_tokenizers, texts)
    assert make_tokenizer(vocabulary).encode_batch(texts) == ids


@pytest.mark.parametrize("name", FAMILIES)
def test_ordinary_text_leaves_no_tile_unresolved(name):
    """Any 64 bytes of it decide both states, and a tile's halo has that much context."""
    automaton = find(FAMILIES[name]).automaton
    text = re.sub(r"(\W)\1{20,}", r"\1", MANUAL[:100_000].encode("ascii", "ignore").decode())  # its rules and tables
    classes = automaton.class_of[np.frombuffer(text.encode(), np.uint8)]
    context = list(np.lib.stride_tricks.sliding_window_view(classes, 64)[::16].T)
    for direction, order in (automaton.from_left, 1), (automaton.from_right, -1):
        assert direction.read(context[::order], from_edge=False)[-1].max() < direction.exact


def check_pieces(pre_tokenizers, texts):
    pattern = find(pre_tokenizers)
    for text, pieces in zip(texts, pieces_by_tokenizers(pre_tokenizers, texts), strict=True):
        assert list(pattern.splitter.pieces(text)) == pieces, ascii(text)
        assert pattern.automaton.piece_starts(text).tolist() == [0, *accumulate(map(len, pieces))][:-1], ascii(text)


@pytest.mark.parametrize("name", FAMILIES)
def test_both_ways_to_split_on_the_cpu(name):
    check_pieces(FAMILIES[name], stress.random_strings(1, 200))


@pytest.mark.thorough
def test_the_patterns_that_llama_cpp_lists():
    """But for one that is no regex, and one that counts up to 512 spaces."""
    texts = [*stress.random_strings(2, 300), "IMGIMGABZ <sentinel:12> 1234567"]
    kinds = set(llama_cpp.kinds()) - {"AFMOE", "JAIS2"}
    assert len(kinds) > 25
    for kind in kinds:
        check_pieces(splits(*llama_cpp.splits(kind)), texts)


@pytest.mark.parametrize("name", ["DeepSeek V3", "Falcon", "Kimi K2"])
def test_a_text_without_ascii_can_be_cut(name):
    assert find(FAMILIES[name]).automaton.separates(np.array(list(map(ord, "水火，水火")))).any()


def test_a_piece_can_start_inside_a_character():
    name = find(FAMILIES["Falcon"]).name
    assert list(reference.pieces("мир", name)) == [b"\xd0", b"\xbc", "ир".encode()]
    assert list(reference.split("мир", name)) == [r"\xd0", r"\xbc", "ир"]


@pytest.mark.parametrize(
    ("regex", "text", "sizes"),
    [
        (r"\s+$", " " * 300_000 + "a", [300_001]),
        (r"(?:a+)+b", "a" * 60, [60]),
        (r"\d{1,3}(?=(?:\d{3})*\b)", "7" * 300_001, [1, *[3] * 100_000]),
    ],
    ids=["quadratic", "exponential", "quadratic look-ahead"],
)
def test_the_cpu_does_not_backtrack_over_a_long_run(regex, text, sizes):
    name, start = find(splits(regex)).name, time.process_time()
    assert list(map(len, reference.pieces(text, name))) == sizes
    assert time.process_time() - start < 5


@pytest.mark.parametrize("name", KNOWN)
def test_every_spelling_of_a_named_pattern_splits_alike(name):
    pattern = patterns.known()[name]
    for spelling in pattern.regex, *pattern.also:
        assert patterns.find(spelling) is pattern
        assert patterns.Pattern("", spelling).automaton.splits_as(pattern.automaton)
        assert (patterns.of_steps(splits(spelling)) == name) == (name not in ("cl100k", "smollm2"))
        if name not in ("cl100k", "smollm2"):
            as_oniguruma = dfa.compile_steps(steps.of_rows([["Regex", spelling, "Removed", True]]))
            assert dfa.Automaton(as_oniguruma).splits_as(pattern.automaton)


@pytest.mark.parametrize(
    ("pre_tokenizers", "name"),
    [
        ([byte_level(True)], "gpt2"),
        (splits(patterns.known()["gpt2"].also[1]), "gpt2"),
        (splits(KNOWN["gpt2"].removesuffix(r"|\s+")), "gpt2"),  # what it leaves out becomes a gap
        (FAMILIES["OLMo 2"], "llama3"),
        (FAMILIES["StarCoder"], "smollm2"),
        ([byte_level()], ""),
        # Pickles hold this.
        (
            [PUNCTUATION, split("é", "MergedWithNext", True, "String"), byte_level(), DIGITS, split(r"\d{3}")],
            r'tokenizers:[["Punctuation","Contiguous"],["String","é","MergedWithNext",true],["ByteLevel"],'
            r'["Digits",false],["Regex","\\d{3}","Isolated",false]]',
        ),
    ],
)
def test_names(pre_tokenizers, name):
    assert find(pre_tokenizers).name == patterns.find(name).name == name


def test_a_second_load_neither_parses_nor_compiles(monkeypatch):
    stored = pickle.dumps(Tokenizer(Vocabulary(BYTES | {b"12": 256}, {}, pattern=r"\d\d|(?s:.)"), "cpu"))
    patterns._compiled.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(patterns, "steps", None)
        assert patterns.find(r"\d\d|(?s:.)").automaton.piece_starts("11212").tolist() == [0, 2, 4]
        tokenizer = pickle.loads(stored)
    assert tokenizer.encode("112 12") == [49, 49, 50, 32, 256]


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        (r"\p{L}+", r"can skip '\x00'"),
        (r"[^a]|a(?!b)", "can skip 'a'"),
        (r"a*|[\s\S]", "can skip"),
        ("lama3", "none of cl100k, gpt2"),
        (r"(a)\1", r"the escape \1"),
        (r"(?<=ab)c", "look-behind of other than one character"),
        (r"\p{Klingon}", r"the property \p{Klingon}"),
        (r"[[:alpha:]]", "[:alpha:] in a class"),
        (r"(?x)a", "the flag x"),
        (r"(?:a*)+", "a repeat of something that can be empty"),
        (r"a?a|a?b", "all start with the same repeat"),
        ("(a", "( that is not closed"),
        ("a)", ") that closes nothing"),
        ("[a", "[ that is not closed"),
        (r"\b{start}a", "starts no repeat"),
        ("*a", "nothing to repeat"),
        (r"\x{d800}", "no character"),
        ("(" * 500, "levels of nesting"),
        ("a" * 20_000, "more than 10,000 characters"),
        (r"[^\p{L}]" * 1000, "ranges of characters"),
        (r"\p{N}{1,200}|\s|\S", "more states than the 128"),
        (r"[ab]{30}a|\s|\S", "more states than can be explored"),
        (r"(?:a{1000}){1000}", "more states than can be explored"),
        ("|".join(chr(0x4E00 + n) * 2 for n in range(40)) + r"|\s|\S", "more classes of characters than the 32"),
        ("|".join(chr(0x4E00 + n) for n in range(300)), "more than 255 classes"),
        ("tokenizers:[", "not JSON"),
        ('tokenizers:[["Regex",1]]', "has the step"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_cannot_be_compiled_is_refused_at_load(regex, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"is not supported: .*{re.escape(message)}"):
        Vocabulary(BYTES, {}, pattern=regex)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    ("pre_tokenizers", "message"),
    [
        ([split(" ", "Removed", kind="String")], "can skip ' '"),
        ([split(r"\w+", "Removed", invert=True)], "can skip"),
        ([split("a", "Sideways")], "has the step"),
        (splits("(?i)ss"), "'ss' in any case"),
        (splits(r"(?i)[\p{L}]"), "such as ß"),
        (splits(r"[^[^\D\d]]"), "Oniguruma can get wrong"),
        (splits(r"\xe9"), r"the escape \x"),
        ([{"type": "Whitespace"}], "the pre-tokenizer Whitespace"),
        ([byte_level(), byte_level()], "ByteLevel twice"),
    ],
)
def test_steps_that_are_refused(pre_tokenizers, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        find(pre_tokenizers)


def test_removing_is_refused_only_where_something_can_be_removed():
    check_pieces([EACH_DIGIT, split(r"\d\d", "Removed"), byte_level()], ["a12 345"])
