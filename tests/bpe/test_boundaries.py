"""Whatever straddles the kernels' own divisions of the text comes out whole."""

import random

import numpy as np
import pytest
import torch
from marks import thorough
from samples import END, MANUAL, random_text

from kernelproof.bpe import texts
from kernelproof.bpe.cuda import string_memory, upload
from kernelproof.bpe.cuda.program import TILE, TRANSCODE_CHARACTERS


def filler(size):
    return ("to be " * size)[: size - 1] + "."


@pytest.mark.parametrize(
    "feature",
    ["we'll've", " \n\n\u3000\u2003x", "🙂's\U00010400's", " Llanfairpwllgwyngyllgogerychwyr", "x" * 33, "-" * 150],
)
def test_each_position_across_a_tile_edge(kernels, oracle, feature):
    feature += f"{END}abcdefghijklmnopqrstuvwxyzabcdef{END}"
    size = len(feature.encode())
    text = filler(TILE - size - 2) + (feature + filler(TILE + 1 - size)) * (size + 4)
    assert kernels.encode(text, allowed_special="all") == oracle.encode(text, allowed_special="all")


@pytest.mark.parametrize("ending", ["word", "\n\n", "水", "'ll", "y" * 40, END])
def test_texts_that_end_near_a_tile_edge(kernels, oracle, ending):
    for size in range(TILE - 3, TILE + 4):
        text = filler(size - len(ending.encode())) + ending
        ids = oracle.encode(text, allowed_special="all")
        assert kernels.encode(text, allowed_special="all") == ids
        assert kernels.encode_batch(["", text, "", text, ""], allowed_special="all") == [[], ids, [], ids, []]


def test_nothing_crosses_from_one_text_to_the_next(tok, oracle):
    whole = f"he'll  \n\n{END}12 aaaa"
    parts = [part for cut in range(len(whole) + 1) for part in (whole[:cut], whole[cut:])]
    assert tok.encode_batch(parts, allowed_special="all") == oracle.encode_batch(parts, allowed_special="all")


def test_more_texts_than_bytes(tok):
    assert tok.encode_batch([]) == []
    assert tok.encode_batch(["", "", "", "a"] * 3000) == [[], [], [], [64]] * 3000


def test_the_output_fits_whatever_came_before(kernels):
    dense, sparse = ("水" * 12_000, [36365, 112] * 12_000), (" information" * 3000, [1321] * 3000)
    for text, expected in (sparse, dense, dense, sparse, sparse, ("", []), dense):
        ids = kernels.encode_to_tensor(text)
        assert ids.tolist() == expected
        assert ids.untyped_storage().nbytes() <= 2 * ids.nbytes + 256
    for text, expected in (sparse, dense, dense, sparse):
        ids, offsets = kernels.encode_batch_to_tensor([text, "", text])
        assert (ids.tolist(), offsets.tolist()) == (2 * expected, [0, len(expected), len(expected), len(ids)])


def test_unaligned_and_strided_tensors(kernels, oracle):
    data = MANUAL.encode("ascii", "ignore")[:9000]
    tensor = torch.tensor(list(data), dtype=torch.uint8, device=kernels.device)
    for view in [slice(1, None), slice(7, 8000), slice(16, 17), slice(None, None, 2)]:
        assert kernels.encode(tensor[view]) == oracle.encode(data[view].decode())
    assert bytes(tensor.tolist()) == data


@pytest.mark.parametrize("widest", ["z", "é", "水", "🙂"])
@pytest.mark.parametrize("short_bytes", [0, upload.SHORT_BYTES])
def test_strings_of_each_width_are_transcoded(kernels, oracle, monkeypatch, widest, short_bytes):
    monkeypatch.setattr(upload, "HOST_ENCODED_CHARACTERS", 0)
    monkeypatch.setattr(upload, "SHORT_BYTES", short_bytes)
    text = "".join(c for c in random_text(random.Random(1), 9000) + MANUAL[:20_000] if c <= widest) + widest
    for variant in (text, widest * 20_000):
        assert string_memory.code_points(variant) is not None
        assert kernels.encode_ordinary(variant) == oracle.encode_ordinary(variant)


@pytest.mark.parametrize("character", ["a", thorough("é"), "水", thorough("🙂")])
def test_texts_that_just_fill_the_standing_buffer(kernels, oracle, character):
    for count in (fits := upload.SHORT_BYTES // len(character.encode()), fits + 1):
        assert kernels.decode(ids := kernels.encode(character * count)) == character * count
        assert ids[:4] == oracle.encode(character * 100)[:4]


def test_surrogates_in_long_strings(tok, oracle):
    rng = random.Random(0)
    text = (
        "a" * (TRANSCODE_CHARACTERS - 1)
        + "\ud83d\ude42"
        + "".join(rng.choices("\ude42 \ud83da", k=upload.HOST_ENCODED_CHARACTERS))
    )
    for variant in (text + "\ud83d", "\ude42" + text + "🙂"):
        assert tok.encode(variant) == oracle.encode(variant)


@pytest.mark.parametrize("longest", [600, 1_500_000])
def test_batches_of_strings_are_read_where_they_lie(kernels, oracle, monkeypatch, longest):
    monkeypatch.setattr(texts, "utf8", None)
    rng = random.Random(longest)
    alphabets = ["ab \0", "aé ", "a水 \ud83d\ude42", "a🙂 \ud83d"]
    batch = [
        "".join(rng.choices(rng.choice(alphabets), k=rng.randrange(longest))) for _ in range(1 + 100_000 // longest)
    ]
    batch += ["", "a", "é", "\ud83d", "\ude42", batch[0], ""]
    assert kernels.encode_ordinary_batch(batch) == list(map(oracle.encode_ordinary, batch))
    with pytest.raises(ValueError, match=rf"texts\[{len(batch)}\] holds .* offset 3"):
        kernels.encode_batch([*batch, "水" + END])


def test_a_large_batch_may_hold_other_things(tok):
    class Subclass(str):
        pass

    for other in (Subclass("hello"), b"hello", np.str_("hello")):
        assert tok.encode_batch(["a"] * 50 + [other]) == [[64]] * 50 + [[31373]]
    with pytest.raises(TypeError, match=r"texts\[50\] .* not NoneType"):
        tok.encode_batch(["a"] * 50 + [None])


def test_strings_that_cannot_be_read_in_place(kernels, oracle, monkeypatch):
    class Subclass(str):
        pass

    text = "naïve 水 " * 5000
    assert kernels.encode(Subclass(text)) == oracle.encode(text)
    monkeypatch.setattr(string_memory, "_WIDTH_SHIFT", 3)
    string_memory._layout_is_known.cache_clear()
    with pytest.warns(UserWarning, match="encoded on the CPU"):
        assert kernels.encode(text) == oracle.encode(text)
    assert kernels.encode_batch([text, text]) == [oracle.encode(text)] * 2
    string_memory._layout_is_known.cache_clear()
