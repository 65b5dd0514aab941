"""Arrow takes a block whole only if going record by record would give the same."""

import json
import random
import sys
import threading
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from corpus_files import contents, json_lines, saved

from kernelproof.readers import arrow
from kernelproof.readers.lines import JsonLinesReader
from kernelproof.readers.records import Block

FRAGMENTS = [
    *(bytes([byte]) for byte in b'{}[]":,\n\r\t\\ \0\x0c\xff10-.eu'),
    *(b"null", b"}\n{", b'"text":"b",', rb"\udc80", rb"\ud83d", b"\xef\xbb\xbf", b'{"text":"c"}'),
]
AWKWARD = [
    b'{"text":"a"}{"text":"b"}\n{"text":"c","x":[{}\n,{}]}',  # two objects on two lines, but not one on each
    b'{"text":"a","x":"}\n{"}\n{"text":"b"}{"text":"c"}',
    b'{"text":"a","text":"b"}',
    b'{"text":"a","x":"\xff"}',
    b'{"x":{"text":"a"}}',
    *(b'{"text":"a","x":%s}' % word for word in [b"nul", b"[nullable]", b"Inf", b"-NaN", rb'{"\e":1}']),
]


def texts_of(packed):
    return [packed.data[start:end].tobytes().decode() for start, end in pairwise(packed.starts)]


def as_array(data):
    return np.frombuffer(bytearray(data), np.uint8)


def damaged_blocks(count):
    rng = random.Random(0)
    records = [{"text": "é\n水🙂}"}, {"x": [{}, {"text": 1.5}], "text": ""}, {"text": "a", "y": None}]
    for _ in range(count):
        lines = [json.dumps(record, ensure_ascii=rng.random() < 0.5) for record in rng.choices(records, k=3)]
        data = rng.choice(["\n", "\r\n", "\n\n"]).join(lines).encode()
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.choice(FRAGMENTS) + data[at + rng.randint(0, 2) :]
        yield data


def test_arrow_takes_nothing_that_python_reads_otherwise():
    taken = 0
    for data in [*AWKWARD, *damaged_blocks(4000)]:
        if packed := arrow.from_json_lines(as_array(data), "text"):
            slow = JsonLinesReader("text").batch(Block(as_array(data), len(data), 0, 0, 0), check_utf8=True)
            assert (texts_of(packed), []) == (slow.texts, slow.bad_records), data
            taken += 1
    assert 100 < taken < 2000


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\n\r\n"])
def test_clean_lines_are_taken_whole(documents, end):
    assert texts_of(arrow.from_json_lines(as_array(json_lines(documents, end=end).encode()), "text")) == documents


@pytest.mark.parametrize("tail", [0, 1, 16_383, 16_384, 16_385, 100_000])
@pytest.mark.parametrize("head", [b"", b"\n", b"a\n" * 8192, b"a\n" * 8192 + b"\n", b"a\n" * 30_000], ids=len)
def test_json_lines_is_cut_after_its_last_line_end(head, tail):
    assert JsonLinesReader("text").last_cut(as_array(head + b"x" * tail).data) == len(head)


@pytest.mark.parametrize("texts", [["", ""], ["a", "", "水", "b"]])
def test_columns_are_joined_from_where_their_slices_start(texts):
    column = pa.array(["skipped", *texts], pa.large_binary())[1:]
    assert texts_of(arrow.from_columns([column])) == texts
    assert texts_of(arrow.from_columns([column, column])) == texts * 2


def test_json_lines_needs_no_arrow(run, tmp_path, documents, monkeypatch):
    file = saved(tmp_path / "a.jsonl", json_lines(documents))
    with_arrow = contents(run(file).folder)
    monkeypatch.setitem(sys.modules, "pyarrow.json", None)  # its import then fails
    assert contents(run(file).folder) == with_arrow


def test_arrow_is_loaded_on_the_calling_thread(run, tmp_path, monkeypatch):
    threads, load = set(), arrow.import_module
    monkeypatch.setattr(arrow, "import_module", lambda name: threads.add(threading.current_thread()) or load(name))
    run(saved(tmp_path / "a.jsonl", json_lines(["a"])))
    assert threads == {threading.current_thread()}
