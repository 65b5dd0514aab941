"""Whatever form the documents are saved in, they get tiktoken's ids."""

import codecs
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from corpus_files import PACK, contents, ids_in, json_array, json_lines, parquet, saved, table
from samples import END, MANUAL

from kernelproof.bpe.corpus import Shards
from kernelproof.studies.gputok import stress, vocabularies


@pytest.fixture(scope="module")
def expected(oracle, documents):
    return list(map(oracle.encode_ordinary, documents))


def test_each_format_on_each_path(run, tok, tmp_path, documents, expected, oracle):
    text = "".join(documents)
    files = [
        saved(tmp_path / "a.txt", text),
        saved(tmp_path / "b.jsonl", json_lines(documents)),
        saved(tmp_path / "empty.txt", ""),
        saved(tmp_path / "empty.jsonl", ""),
        parquet(tmp_path / "empty.parquet", pa.array([], pa.string())),
        parquet(tmp_path / "c.parquet", documents),
        saved(tmp_path / "d.json.gz", json_array(documents)),
        saved(tmp_path / "e.csv", table(documents)),
        saved(tmp_path / "f.tsv.zst", table(documents, "\t")),
    ]
    shards = run(files, tokenizer=tok, threads=3, shard_bytes=8000)
    assert ids_in(shards.folder) == [oracle.encode_ordinary(text), *expected, [], *expected * 4]
    counts = [1, len(documents), 1, 0, 0, *[len(documents)] * 4]
    assert [file["documents"] for file in shards.manifest["inputs"]] == counts
    assert len(shards.files) > 6 and shards.dtype == np.uint16


def test_records_that_are_all_empty(run, tok, tmp_path):
    files = [saved(tmp_path / "a.jsonl", json_lines(["", ""])), parquet(tmp_path / "b.parquet", [""])]
    assert ids_in(run(files, tokenizer=tok).folder) == [[], [], []]


@pytest.mark.gpu
def test_full_blocks_on_many_threads(run, gpu, tmp_path, oracle):
    """With an id for each byte, the last file's ids fill the buffer that they share with the text."""
    docs = [MANUAL[start : start + 3000] for start in range(0, len(MANUAL), 3000)] + ["\x01 \x02" * 50_000]
    copies = 40_000_000 // len("".join(docs))
    expected = list(map(oracle.encode_ordinary, docs)) * copies
    files = [saved(tmp_path / "a.jsonl", json_lines(docs * copies)), parquet(tmp_path / "b.parquet", docs * copies)]
    assert ids_in(run(files, tokenizer=gpu, shard_bytes=16 << 20).folder) == expected * 2
    shards = run(saved(tmp_path / "a.txt", "\x01\n" * 20_000_000), tokenizer=gpu, shard_bytes=16 << 20)
    assert np.array_equal(shards[0], np.tile(oracle.encode("\x01\n"), 20_000_000))


@pytest.mark.parametrize("name", ["o200k_harmony", vocabularies.QWEN, vocabularies.ROBERTA])
def test_other_vocabularies(run, source, tmp_path):
    text = "".join(stress.random_strings(2, 400)).lstrip("\ufeff")
    shards = run(saved(tmp_path / "a.txt", text), tokenizer=source.load(None), encoding="utf-8", shard_bytes=512)
    assert ids_in(shards.folder) == source.ids([text])
    assert shards.dtype == (np.uint16 if source.name == vocabularies.ROBERTA else np.uint32)


@pytest.mark.parametrize("suffix", list(PACK)[1:])
def test_compression(run, tmp_path, documents, expected, oracle, suffix):
    lines = json_lines(documents).encode()
    joined = tmp_path / "joined.JSONL"  # known by its first bytes, and made as `cat` would
    joined.write_bytes(PACK[suffix](lines[:999]) + PACK[suffix](lines[999:]))
    files = [saved(tmp_path / f"a.json{suffix}", lines), joined, saved(tmp_path / f"b.txt{suffix}", MANUAL[:9000])]
    assert ids_in(run(files).folder) == [*expected, *expected, oracle.encode_ordinary(MANUAL[:9000])]


@pytest.mark.parametrize("suffix", ["", ".zst"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_files_as_people_save_them(run, tmp_path, documents, expected, oracle, encoding, suffix):
    text, lines = "".join(documents[38:]), json_lines(documents[38:], end="\r\n\r\n \t\r\n").rstrip()
    files = [
        saved(tmp_path / f"a.txt{suffix}", f"\ufeff{text}".encode(encoding)),
        saved(tmp_path / f"b.jsonl{suffix}", f"\ufeff{lines}\n\ufeff{lines}".encode(encoding)),
        saved(tmp_path / f"unmarked.jsonl{suffix}", lines.encode(encoding)),
    ]
    assert ids_in(run(files).folder) == [oracle.encode_ordinary(text), *expected[38:] * 3]


def test_options_name_the_format_encoding_and_field(run, tmp_path, oracle):
    file = saved(tmp_path / "a.dat", '{"body": "café", "n": 1' + "0" * 5000 + "}").rename(tmp_path / "a")
    file.write_bytes(file.read_text("utf-8").encode("cp1252"))
    marked = saved(tmp_path / "b", codecs.BOM_UTF8 + '{"body": "é\\ud800"}'.encode())
    shards = run([file, marked], format="jsonl", encoding="cp1252", field="body")
    assert ids_in(shards.folder) == [oracle.encode("café"), oracle.encode("é\ufffd")]


@pytest.mark.parametrize("kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_parquet_columns(run, tmp_path, documents, expected, kind):
    file = parquet(tmp_path / "no suffix", pa.array(documents).cast(kind), "body", row_group_size=1000)
    shards = run(file, field="body")
    assert ids_in(shards.folder) == expected and len(shards.files) > 3


def test_special_tokens(run, tmp_path, documents, oracle):
    text = f"one {END}two{END}" * 500
    files = [saved(tmp_path / "a.txt", text), saved(tmp_path / "b.jsonl", json_lines(documents))]
    found = ids_in(run(files, append_eot=True, allow_special=True, shard_bytes=300).folder)
    assert found == [[*oracle.encode(each, allowed_special="all"), oracle.eot_token] for each in [text, *documents]]


def test_small_files_share_shards_and_threads_change_nothing(run, tmp_path, documents, expected):
    files = [saved(tmp_path / f"{at}.txt", f"\ufeff{text}") for at, text in enumerate(documents)]
    shards = run(files)
    assert ids_in(shards.folder) == expected and len(shards.files) < len(files) / 3
    assert contents(run(files, threads=4).folder) == contents(shards.folder)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(run, tmp_path, cpu, monkeypatch, name):
    def peak(copies):
        file = saved(
            tmp_path / name, {"a.json": json_array, "a.csv": table}.get(name, json_lines)([MANUAL[:1000]] * copies)
        )
        tracemalloc.start()
        try:
            run(file, shard_bytes=1 << 20, format="text" if name == "a.txt" else None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The reference is slow, and its own memory is not at issue.
    encode = cpu._encoder.encode_batch
    monkeypatch.setattr(cpu._encoder, "encode_batch", lambda texts, *_: encode(["a"] * len(texts), (), ()))
    monkeypatch.setattr(cpu._encoder, "encode", lambda text, *_: encode(["a"], (), ())[0])
    peak(1)
    assert peak(10_000) < peak(1000) + (1 << 20)


def test_the_reader(run, tmp_path, documents, expected):
    shards = pickle.loads(pickle.dumps(run(saved(tmp_path / "a.jsonl", json_lines(documents)))))
    assert [ids.tolist() for ids in shards] == expected and shards[-2].tolist() == expected[-2]
    flat = [id_ for ids in expected for id_ in ids]
    assert shards.tokens(3, shards.n_tokens).tolist() == flat[3:] and len(shards.tokens(len(flat), len(flat))) == 0
    with pytest.raises(IndexError):
        shards.tokens(0, len(flat) + 1)

    shards.files[1].write_bytes(b"\0\0")
    with pytest.raises(ValueError, match=f"damaged: {shards.files[1].name}"):
        Shards(shards.folder)
    manifest = shards.folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="later release"):
        Shards(shards.folder)


def test_version_1_opens(oracle):
    shards = Shards(Path(__file__).parents[1] / "released" / "shards")
    assert [oracle.decode(ids.tolist()) for ids in shards] == ["hello world", "", "Hi"]
