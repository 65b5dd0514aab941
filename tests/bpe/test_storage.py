"""The disk cache, and pickles from earlier releases."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from rank_files import as_rank_file

from kernelproof import Tokenizer
from kernelproof.bpe import vocabulary
from kernelproof.bpe.cuda import tables
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.vocab import disk_cache, pickles

BYTES = {bytes([byte]): byte for byte in range(256)}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPROOF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load(tmp_path, **tokens):
    file = tmp_path / "ranks.tiktoken"
    file.write_bytes(as_rank_file(BYTES | {token.encode(): rank for token, rank in tokens.items()}))
    return Tokenizer.from_rank_file(file, "gpt2", device="cpu")


def test_a_second_start_builds_nothing(tmp_path, monkeypatch, host_stream):
    def ids():
        return GpuEncoder(load(tmp_path, ab=256).vocabulary, host_stream.device).encode_to_list("abc", (), ())

    assert ids() == [256, 99]
    monkeypatch.setattr(tables, "build", None)
    monkeypatch.setattr(vocabulary, "_merges", None)
    assert ids() == [256, 99]


def test_a_changed_file_is_read_again(tmp_path):
    assert load(tmp_path, ab=256).encode("abc") == [256, 99]
    assert load(tmp_path, bc=256).encode("abc") == [97, 256]


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-40], lambda d: d.replace(b"\xffab", b"\xffbc")])
def test_a_damaged_entry_is_built_again(tmp_path, cache, damage):
    load(tmp_path, ab=256)
    (entry,) = cache.iterdir()
    damaged = damage(entry.read_bytes())
    assert damaged != entry.read_bytes()
    entry.write_bytes(damaged)
    assert load(tmp_path, ab=256).encode("abc") == [256, 99]
    assert entry.read_bytes() != damaged


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, cache):
    cache.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="set KERNELPROOF_CACHE"):
        assert load(tmp_path, ab=256).encode("ab") == [256]


def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 35_000)
    for key in range(6):
        disk_cache.cached([bytes([key])], lambda: {"data": np.zeros(10_000, np.uint8)})
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("template", [257, 256, 257, 257]),
        ("listed merges", [256, 257]),
        ("whole pieces from the hub", [256, 257]),
        ("whole pieces from a file", [256, 257]),
        ("encoding", None),
        ("rank file", None),
    ],
)
def test_a_first_format_pickle_follows_the_library_that_it_came_from(origin, expected):
    """Written by 7891c6b. Each has the tokens "ab" and "<end>", and settings that its user made."""
    first = pickle.loads((Path(__file__).parent / "released" / "tokenizers.pickle").read_bytes())[origin]
    for tok in (first, pickle.loads(pickle.dumps(first))):
        assert (tok.pad_token_id, tok.padding_side, tok.model_max_length) == (257, "left", 9)
        assert tok.encode_ordinary("ab") == [256]
        if expected:
            assert tok.encode("ab<end>") == expected
        else:
            with pytest.raises(ValueError, match="disallowed special token"):
                tok.encode("ab<end>")


def test_a_first_format_pickle_opens_alike_in_every_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in Path("tiny/tokenizer.json"), Path("org/model"):  # the names of an encoding, and of a model on the hub
        file.parent.mkdir()
        file.touch()
    loaded = pickle.loads((Path(__file__).parent / "released" / "tokenizers.pickle").read_bytes())
    assert loaded["whole pieces from the hub"].encode("ab<end>") == [256, 257]
    with pytest.raises(ValueError, match="disallowed special token"):
        loaded["encoding"].encode("ab<end>")


def test_a_pickle_of_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "FORMAT", pickles.FORMAT + 1)
        data = pickle.dumps(load(tmp_path))
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(data)
