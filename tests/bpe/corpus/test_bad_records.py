import os
import re
import shutil

import pyarrow as pa
import pytest
from corpus_files import PACK, ids_in, json_lines, parquet, saved, skipped_in
from samples import MANUAL

from kernelproof.bpe.corpus import BrokenRecordError
from kernelproof.readers import records

BROKEN = {
    b'{"text": "cut sho': "not one JSON object",
    b'{"text": "a"} {"text": "b"}': "not one JSON object",
    b'["text"]': "it is an array",
    b'{"body": "a"}': r"no field 'text', only \['body'\]",
    b'{"text": null}': "is null",
    b'{"text": 7}': "is a number",
    b'{"text": "\xff"}': "not text in the file's encoding",
    b"[" * 3000: "nested too deeply|not one JSON object",
    b'{"text": "' + b"long " * 9000 + b'"}': "more than 8,000 bytes",
}


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("line", BROKEN, ids=range(len(BROKEN)))
def test_a_broken_record_is_named(run, tmp_path, documents, name, line):
    good = json_lines(documents[:20], end="\n\n").encode()
    file = saved(tmp_path / name, good + line + b"\n" + good)
    with pytest.raises(BrokenRecordError, match=f"{re.escape(str(file))}, line 41: .*({BROKEN[line]})"):
        run(file)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst"])
def test_broken_records_can_be_skipped(run, tmp_path, documents, oracle, name):
    good = json_lines(documents[:5]).encode()
    file = saved(tmp_path / name, b"\n".join(good + line for line in BROKEN))
    files = [file, shutil.copy(file, tmp_path / f"copy of {name}")]
    shards = run(files, skip_broken=True)
    assert ids_in(shards.folder) == list(map(oracle.encode, documents[:5])) * 2 * len(BROKEN)
    skipped = skipped_in(shards.folder)
    assert [(each["file"], each["line"]) for each in skipped] == [
        (str(file), 6 * n) for file in files for n in range(1, 10)
    ]
    assert shards.manifest["skipped"] == 18


def test_bad_bytes_in_plain_text(run, tok, tmp_path, oracle):
    prose = MANUAL[:6000].encode()
    data = prose + (b"caf\xe9 " + b"word " * 300) * 3 + b"\n" + prose + b"\xe6\xb0"
    file, first = saved(tmp_path / "a.txt", data), prose.count(b"\n") + 1
    with pytest.raises(BrokenRecordError, match=f"line {first}: it has bytes"):
        run(file, tokenizer=tok, threads=1)
    shards = run(file, tokenizer=tok, skip_broken=True)
    assert ids_in(shards.folder) == [oracle.encode(data.decode(errors="replace"))]
    assert [each["line"] for each in skipped_in(shards.folder)] == [first, 2 * first]


def test_bad_utf16_is_named_by_its_line(run, tmp_path):
    with pytest.raises(BrokenRecordError, match="line 3"):
        run(saved(tmp_path / "a.txt", "a\nb\n\ud800c\n".encode("utf-16", "surrogatepass")))


def test_broken_rows(run, tok, tmp_path, documents, oracle):
    good = [text.encode() for text in documents[:20]]
    file = parquet(tmp_path / "a.parquet", pa.array([*good, None, b"\xff", *good, b"a" * 8001], pa.binary()))
    with pytest.raises(BrokenRecordError, match="row 21: its field 'text' is null"):
        run(file)
    with pytest.raises(BrokenRecordError, match="row 2: it has bytes that are not UTF-8"):  # valid once joined
        run(parquet(tmp_path / "b.parquet", [b"a", b"\xc3", b"\xa9"]), tokenizer=tok)
    shards = run(file, tokenizer=tok, skip_broken=True)
    assert ids_in(shards.folder) == list(map(oracle.encode, documents[:20])) * 2
    assert [each["line"] for each in skipped_in(shards.folder)] == [21, 22, 43]


def test_text_without_a_cut_is_refused_past_the_limit(run, tmp_path, oracle):
    text = "one\ntwo\nthree " + "ACGT" * 1900 + " end"
    assert ids_in(run(saved(tmp_path / "a.txt", text)).folder) == [oracle.encode(text)]
    with pytest.raises(ValueError, match="line 3: no place in the next 8,000 bytes"):
        run(saved(tmp_path / "a.txt", text.replace("ACGT", "ACGT" * 5)), skip_broken=True)


@pytest.mark.parametrize("suffix", [*list(PACK)[1:], ".parquet"])
def test_a_file_that_is_cut_short_is_never_taken_for_whole(run, tmp_path, suffix):
    file = tmp_path / f"a{suffix}"
    parquet(file, [MANUAL[:300]] * 50) if suffix == ".parquet" else saved(file, MANUAL[:20_000])
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(ValueError, match=f"a{suffix} is damaged, cut short"):
        run(file, tmp_path / "out", skip_broken=True)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_what_cannot_be_read_is_refused_before_anything_is_written(run, tmp_path):
    good = saved(tmp_path / "good.txt", "a")
    os.mkfifo(tmp_path / "pipe")
    table = parquet(tmp_path / "a.parquet", ["a"])
    cases = [
        (tmp_path / "missing", {}, "there is no file"),
        (tmp_path, {}, "is a folder"),
        (tmp_path / "pipe", {}, "not a regular file"),
        (saved(tmp_path / "a.txt", "text".encode("utf-16-le")), {}, "NUL bytes"),
        (saved(tmp_path / "a.parquet.gz", table.read_bytes()), {}, "unpack it"),
        (table, {"field": "body"}, r"needs one column 'body', and has \['id', 'text'\]"),
        (table, {"field": "id"}, "holds int64"),
        (good, {"encoding": "hex"}, "encoding must be"),
        (good, {"format": "xml"}, "format must be"),
        (good, {"threads": 0}, "threads must be"),
        (good, {"shard_bytes": 1}, "shard_bytes must be"),
    ]
    for file, options, message in cases:
        with pytest.raises(ValueError, match=message):
            run([good, file], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("suffix", list(PACK)[1:])
def test_a_damaged_later_stream_is_not_taken_for_the_end(run, tmp_path, suffix):
    stream, file = PACK[suffix](json_lines(["a"] * 10).encode()), tmp_path / f"a.jsonl{suffix}"
    file.write_bytes(stream + b"?" + stream[1:] + stream)
    with pytest.raises(ValueError, match="is damaged"):
        run(file)
    if suffix != ".zst":  # its format has no padding
        file.write_bytes((stream + bytes(8)) * 3)
        assert len(run(file)) == 30


def test_skipping_every_record_is_no_success(run, tmp_path):
    file = saved(tmp_path / "a.jsonl", json_lines(["a", "b"], "body"))
    with pytest.raises(ValueError, match=r"every record is broken, first .*line 1: it has no field 'text'"):
        run(file, tmp_path / "out", skip_broken=True)
    assert len(run(file, tmp_path / "out", field="body")) == 2


def test_a_file_that_is_not_what_its_name_says_is_refused(run, tmp_path):
    lines = saved(tmp_path / "a.jsonl-00000-of-00008", json_lines(["a", "b"]))
    (tmp_path / "page.txt.gz").write_text("<html>Not found</html>")
    (tmp_path / "loop").symlink_to("loop")
    cases = [
        (lines, {}, "looks like JSON Lines"),
        (saved(tmp_path / "a.dat", "some prose"), {"field": "body"}, "has no fields"),
        (tmp_path / "page.txt.gz", {}, "not compressed"),
        (shutil.make_archive(tmp_path / "b", "zip", tmp_path, lines.name), {}, "zip archive"),
        (shutil.make_archive(tmp_path / "b", "gztar", tmp_path, lines.name), {}, "tar archive"),
        (tmp_path / "loop", {}, "cannot be read"),
        (tmp_path / ("long" * 100), {}, "cannot be read"),
    ]
    for file, options, message in cases:
        with pytest.raises(ValueError, match=message):
            run(file, **options)
    assert [len(run(lines, format=format)) for format in ("jsonl", "text")] == [2, 1]


def test_relative_and_awkward_names(run, tmp_path, monkeypatch):
    saved(tmp_path / "~$draft.txt", "hello")
    monkeypatch.chdir(tmp_path)
    shards = run("~$draft.txt", "~$out")
    monkeypatch.chdir(tmp_path.parent)
    assert shards[0].tolist() == [31373]
