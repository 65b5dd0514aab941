"""The ids are tiktoken's."""

import random
import string

import pytest
from marks import thorough
from samples import CORPORA, END, MANUAL, random_text

from kernelproof.bpe import reference
from kernelproof.bpe.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("", []),
        ("hello world", [31373, 995]),
        ("a\udc80b", [64, 4210, 65]),
        ("a\n\nb", [64, 198, 198, 65]),
        ("a\n\n", [64, 628]),
        ("\u1c89's", [157, 110, 231, 338]),
        ("I'M he's ?'s 's", [40, 6, 44, 339, 338, 5633, 6, 82, 705, 82]),
        ("naïve Noël's", [2616, 38776, 1400, 26689, 75, 338]),
    ],
    ids=ascii,
)
def test_known_ids(tok, text, ids):
    assert tok.encode(text) == ids


def test_the_reference_alone_gives_tiktokens_ids(vocabulary, oracle):
    text = f"I'M naïve{END} 水🙂  12345\n\nunmergeablexyzzy"
    ids = reference.encode(text, vocabulary.ranks, vocabulary.special_tokens)
    assert ids == oracle.encode(text, allowed_special="all")


def test_one_huge_piece(tok):
    assert tok.encode("q" + "ab" * 100_000) == [80] + [397] * 100_000


def test_a_run_that_overflows_regex_engines(tok):
    assert tok.encode(" " * 10**6 + "x") == [220] * 999_999 + [2124]


def test_a_long_run_of_multibyte_letters(tok, oracle):
    ids = tok.encode("水" * 30_000)
    assert len(ids) == 60_000
    assert ids == oracle.encode("水") * 30_000


def test_real_text(tok, oracle):
    for text in [MANUAL, *(path.read_bytes().decode() for path in CORPORA)]:
        assert tok.encode_ordinary(text) == tok.encode_ordinary(text.encode()) == oracle.encode_ordinary(text)


@pytest.mark.parametrize("plane", [0, 1, *map(thorough, range(2, 17))])
def test_every_code_point_in_context(tok, oracle, plane):
    # Whether the contraction and the neighbours' merges survive tells the four kinds of character apart.
    text = "".join(f"a{c}'s 1{c}1\n\n{c}" for c in map(chr, range(plane << 16, plane + 1 << 16)))
    assert tok.encode_ordinary(text) == oracle.encode_ordinary(text)


def test_every_token_alone_and_joined(tok, oracle):
    words = [oracle.decode([id_]) for id_ in range(50_256)]
    assert tok.encode_ordinary_batch(words) == list(map(oracle.encode_ordinary, words))
    one_piece = "".join(word for word in words if word.isascii() and word.isalpha())
    assert tok.encode_ordinary(one_piece) == oracle.encode_ordinary(one_piece)


@pytest.mark.parametrize("seed", [0, thorough(1), thorough(2)])
def test_random_batches(tok, oracle, seed):
    rng = random.Random(seed)
    texts = [random_text(rng, rng.choice([0, 1, 2, 3, 5, 10, 30, 200])) for _ in range(3000)]
    assert tok.encode_ordinary_batch(texts) == list(map(oracle.encode_ordinary, texts))
    assert tok.encode_batch(texts, allowed_special="all") == [oracle.encode(t, allowed_special="all") for t in texts]


@pytest.mark.parametrize("seed", [0, thorough(1), thorough(2)])
def test_random_long_texts(tok, oracle, seed):
    rng = random.Random(seed)
    text = "".join(random_text(rng, 40) for _ in range(2000))
    assert tok.encode(text, allowed_special={END}) == oracle.encode(text, allowed_special={END})


@pytest.mark.parametrize(
    "alphabet", [string.ascii_letters, "ab", "-" * 50 + "=", "のーン", "\n\xa0", *map(thorough, ["ACGT", "01", "-="])]
)
def test_random_long_pieces(tok, oracle, alphabet):
    rng = random.Random(alphabet)
    sizes = [*range(28, 70), 255, 256, 257, 1000, 4095, 4096, 4097, 4200, 8191, 8192, 8193, 20_000]
    pieces = ["".join(rng.choices(alphabet, k=size)) for size in sizes]
    assert tok.encode_batch(pieces) == list(map(oracle.encode, pieces))
    assert tok.encode(" x ".join(pieces)) == oracle.encode(" x ".join(pieces))


@pytest.mark.parametrize("unit", ["0", "-", "\n", "ÃÂ", *map(thorough, ["a", "ha", "…"])])
def test_runs_of_one_token_pair_off_from_the_left(tok, oracle, unit):
    runs = [lead + unit * count for count in [*range(1, 140), 513, 9001, 17_002] for lead in ("", " ")]
    assert tok.encode_batch(runs) == list(map(oracle.encode, runs))


@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 5))])
def test_other_vocabularies_with_tangled_merges(make_tokenizer, seed):
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    rng = random.Random(seed)
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}

    def encoding():
        return tiktoken.Encoding("random", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    for _ in range(60):  # as in training: a new token joins two neighbours of an encoded text
        parts = encoding().decode_tokens_bytes(encoding().encode("".join(rng.choices("aaabc", k=200))))
        at = rng.randrange(len(parts) - 1)
        ranks[parts[at] + parts[at + 1]] = len(ranks)
    texts = ["".join(rng.choices("aaabc", k=size)) for size in [*range(100), 1000, 10_000]]
    assert make_tokenizer(Vocabulary(ranks, {})).encode_batch(texts) == encoding().encode_batch(texts)
