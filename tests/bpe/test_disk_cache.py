"""The disk cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from rank_files import as_rank_file

from kernelproof import Tokenizer
from kernelproof.bpe import vocabulary
from kernelproof.bpe.cuda import tables
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.vocab import disk_cache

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
    monkeypatch.setattr(vocabulary, "derive", None)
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


def test_an_edit_in_any_folder_of_the_package_changes_the_key(tmp_path, monkeypatch):
    package = Path(shutil.copytree(Path(vocabulary.__file__).parent, tmp_path / "bpe"))
    monkeypatch.setattr(disk_cache, "__file__", package / "vocab" / "disk_cache.py")
    digests = {disk_cache._code_digest.__wrapped__()}
    for name in "vocabulary.py", "cuda/tables.py", "pretokenize/unicode_classes.txt", "pretokenize/patterns/qwen.toml":
        (package / name).write_bytes((package / name).read_bytes() + b"#")
        digests.add(disk_cache._code_digest.__wrapped__())
    assert len(digests) == 5
