"""JSON arrays are streamed, and give what `json.loads` gives."""

import json
import random

import pytest
from corpus_files import ids_in, json_array, read, saved, skipped_in

from kernelproof.bpe.corpus import BrokenRecordError
from kernelproof.readers import json_reader, records

OTHERS = [None, True, -1.5e-7, float("-inf"), "🙂\\", [{"text": "]"}], {}]


@pytest.mark.parametrize("window", [1, 7, 1 << 18])
@pytest.mark.parametrize("indent", [None, 2])
def test_wherever_the_window_ends(tmp_path, documents, monkeypatch, window, indent):
    monkeypatch.setattr(json_reader, "_CHUNK_BYTES", window)
    rng = random.Random(0)
    objects = [{"a": rng.choice(OTHERS), "text": text, "z": rng.choice(OTHERS)} for text in documents]
    for content in (
        json.dumps(objects, indent=indent),
        json.dumps(documents, indent=indent, ensure_ascii=False),
        "\n".join(json.dumps(each, indent=indent) for each in objects),  # as jq prints them
        "\r".join(map(json.dumps, objects)),
    ):
        assert read(saved(tmp_path / "a.json", content)) == documents


def test_a_damaged_array_is_read_only_if_json_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "_CHUNK_BYTES", 5)
    rng, whole, taken = random.Random(0), json.dumps([{"text": "a\n", "n": [1.5]}, {"text": "🙂"}, {"text": ""}]), 0
    for _ in range(600):
        at = rng.randrange(1, len(whole) + 1)
        content = whole[:at] + rng.choice(["", *'[]{},:"\\ 1\n']) + whole[at + rng.choice([0, 1, 99]) :]
        try:
            expected = [each["text"] for each in json.loads(content)]
        except (ValueError, LookupError, TypeError):
            with pytest.raises(ValueError, match=r"a\.json, line \d"):
                read(saved(tmp_path / "a.json", content))
        else:
            taken += 1
            assert read(saved(tmp_path / "a.json", content)) == expected
    assert 30 < taken < 300


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
def test_encodings_need_no_mark(tmp_path, encoding):
    assert read(saved(tmp_path / "a.jsonl", json_array(["水", "b"]).encode(encoding))) == ["水", "b"]


@pytest.mark.parametrize("between", [b",", b",\n"])
def test_broken_records_are_named_and_can_be_skipped(run, tmp_path, oracle, monkeypatch, between):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)
    monkeypatch.setattr(json_reader, "_CHUNK_BYTES", 101)
    long = json.dumps({"text": '}"\\' * 9000, "more": [[], {}]}).encode()
    broken = [b"12345", b"12345", b'"a"', b'{"text": null}', b'{"body": "a"}', b'{"text": "\xff"}', long]
    file = saved(tmp_path / "a.json", b"[" + between.join([b'{"text": "a"}', *broken, b'{"text": "b"}']) + b"]")
    with pytest.raises(BrokenRecordError, match=rf"a\.json, line {len(between)}: it is a number.*\(record 2\)"):
        run(file)
    folder = run(file, skip_broken=True).folder
    assert ids_in(folder) == [oracle.encode("a"), oracle.encode("b")]
    assert [each["line"] for each in skipped_in(folder)] == ([1] * 7 if between == b"," else list(range(2, 9)))


def test_an_array_that_is_cut_short_is_never_taken_for_whole(run, tmp_path):
    with pytest.raises(ValueError, match=r"line 3: .* cut short"):
        run(saved(tmp_path / "a.json", '[\n{"text": "a"},\n{"text": "b"}'), skip_broken=True)
