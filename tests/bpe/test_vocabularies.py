"""Each vocabulary gives the ids of its own library."""

import random
from itertools import pairwise

import pytest
import tokenizers
from marks import thorough
from samples import CORPORA, MANUAL

from kernelproof.bpe.cuda import program, upload
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.pretokenize import unicode
from kernelproof.studies.gputok import stress, vocabularies

# test_ids.py covers r50k_base, and test_transformers_call.py RoBERTa. The others are close to r50k and o200k_harmony.
THOROUGH = "r50k_base", "RoBERTa", "p50k_base", "o200k_base"
NAMES = [thorough(name) if name in THOROUGH else name for name in vocabularies.ALL]
pytestmark = pytest.mark.parametrize("name", NAMES, scope="module")

TAILS = bytes(range(0x80, 0xC0))


def check(tok, source, texts):
    for text, ours, theirs in zip(texts, tok.encode_ordinary_batch(texts), source.ids(texts), strict=True):
        assert ours == theirs, ascii(text[:300])


def test_prose_and_code(each, source):
    corpora = [path.read_bytes().decode() for path in CORPORA]
    check(each, source, [MANUAL[:60_000], stress.source_code()[-60_000:], *corpora])


def test_random_strings(each, source):
    texts = stress.random_strings(0, 3000, list(each.vocabulary.special_tokens)[:2])
    check(each, source, texts)
    assert [each.encode_ordinary("".join(texts))] == source.ids(["".join(texts)])


def test_code_points(each, source):
    """A GPU takes them all. Elsewhere a sample does, with both sides of a third of the edges between classes."""
    codes = range(unicode.CODE_POINTS)
    if each.device.type != "cuda":
        rng = random.Random(source.name)
        edges = [code for code, (a, b) in enumerate(pairwise(unicode.symbols().tolist())) if a != b]
        codes = [
            *range(0x400),
            *rng.sample(codes, 500),
            *(c + i for c in rng.sample(edges, len(edges) // 3) for i in (0, 1)),
        ]
    check(each, source, stress.code_points(codes))


def test_runs_longer_than_a_tile(each_kernels, source):
    runs = stress.long_runs(0, 18_000) + stress.long_runs(1, 400)
    check(each_kernels, source, runs)
    assert [each_kernels.encode_ordinary("".join(runs))] == source.ids(["".join(runs)])


def test_each_position_across_a_tile_edge(each_kernels, source):
    tile = program.tile_bytes(Variant.of(each_kernels.vocabulary))
    feature = " 1234567 \n\n  We'LL e\u0323\u0301HTTPServer\x04水水 Llanfairpwllgwyngyllgogerychwyrn" + "8" * 70
    size = len(feature.encode())
    filler = "to be " * tile
    text = filler[: tile - size - 2] + (feature + filler[: tile + 1 - size]) * (size + 4)
    assert [each_kernels.encode_ordinary(text)] == source.ids([text])


def test_tokens_alone_and_joined(each, source):
    """All that no merge makes, and a sample of the others."""
    vocabulary, rng = each.vocabulary, random.Random(0)
    count = len(vocabulary.ranks) if each.device.type == "cuda" else 3000
    tokens = [*map(vocabulary.bytes_of.get, vocabulary.whole_only.tolist()), *rng.sample(list(vocabulary.ranks), count)]
    words = [token.decode(errors="ignore") for token in tokens]
    letters = [word for word in words if word.isalpha() and word.lower() == word]
    check(each, source, [*words, *(word + "s" for word in words), *("".join(letters[i::40]) for i in range(40))])


def test_words_of_other_scripts_run_together(each_kernels, source):
    """Cuts between characters are exact, and so are the tokens that hold part of one."""
    rng = random.Random(0)
    tokens = [token for token in each_kernels.vocabulary.ranks if min(token) >= 0x80]
    completed = (b"\xe6\xb0"[: 3 - len(t) + len(t.lstrip(TAILS))] * (t[0] in TAILS) + t + b"\xa0\xa0" for t in tokens)
    words = [word for token in completed if (word := token.decode(errors="ignore")).isalpha()]
    check(each_kernels, source, ["".join(rng.choices(words, k=12)) for _ in range(2000)])


def test_long_strings_are_transcoded_first(each_kernels, source, monkeypatch):
    monkeypatch.setattr(upload, "HOST_ENCODED_CHARACTERS", 0)
    text = "e\u0301" + "5" * 9000 + " naïve" * 500
    assert [each_kernels.encode_ordinary(text)] == source.ids([text])


def test_special_tokens(each, source):
    specials = random.Random(0).choices(sorted(each.special_tokens_set), k=20)
    texts = stress.random_strings(1, 1000, [*specials, *(token[:-1] for token in specials), "\u0338"])
    if source.library == "tiktoken":
        expected = [source.encoding.encode(text, allowed_special="all") for text in texts]
    else:
        backend = tokenizers.Tokenizer.from_file(str(source.file))
        expected = [row.ids for row in backend.encode_batch(texts, add_special_tokens=False)]
    assert each.encode_batch(texts, allowed_special="all") == expected
    with pytest.raises(ValueError, match=r"disallowed special token .* at byte offset 4"):
        each.encode("e\u0301 " + specials[0])
