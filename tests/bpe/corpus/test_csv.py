"""CSV and TSV give the documents that were written, or an error with the file and line."""

import csv
import io
import random

import pandas as pd
import pytest
from corpus_files import ids_in, read, saved, skipped_in, table

from kernelproof.bpe.corpus import BrokenRecordError
from kernelproof.readers import csv_reader, records

TEXTS = ["one, two; three", 'a "quote"\nand\ta line', "café"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_pandas_writes(tmp_path, delimiter, quoting):
    rng, alphabet = random.Random(0), ["text", *'ab,;\t|""\n\r é水\x85\u2028\\']
    for _ in range(40):
        texts = ["".join(rng.choices(alphabet, k=rng.randrange(8))) for _ in range(rng.randint(1, 6))]
        frame = pd.DataFrame({"other": texts[::-1], "text": texts, "n": 1}).sample(
            frac=1, axis=1, random_state=len(texts)
        )
        frame.to_csv(
            tmp_path / "a.csv", sep=delimiter, quoting=quoting, index=rng.random() < 0.5, lineterminator="\r\n"
        )
        assert read(tmp_path / "a.csv", format="tsv" if delimiter == "\t" else None) == texts


@pytest.mark.parametrize(
    "content",
    [
        table(TEXTS, end="\r"),
        table(TEXTS).rstrip(),
        table(TEXTS, field="TEXT"),
        table(TEXTS).encode("utf-8-sig"),
        table(TEXTS, "|").encode("utf-16"),
        "\n" * 80 + table(TEXTS),
        "sep=;\r\n" + table(TEXTS, ";"),
        "Reviews;\nas of 1,5 May\n;\n\n" + table(TEXTS, ";") + ";\n;\n \n",
        table(TEXTS[:1]) + "\ufeff" + table(TEXTS[1:]),
        'id, text\n1, "one, two; three"\n2, "a ""quote""\nand\ta line"\n3, café\n',
        'text\none, two; three\n\n"a ""quote""\nand\ta line"\ncafé\n',
    ],
    ids=["CR", "no end", "case", "mark", "UTF-16", "blank lines", "sep", "titles", "joined", "spaces", "one column"],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(saved(tmp_path / "a.csv", content)) == read(saved(tmp_path / "a.tsv", content)) == TEXTS


def test_the_column_in_the_fields_own_case_is_preferred(tmp_path):
    assert read(saved(tmp_path / "a.csv", "Text,text\na,b\n")) == ["b"]


def test_one_column_keeps_empty_cells_and_ones_that_spell_its_name(tmp_path):
    assert read(saved(tmp_path / "a.csv", 'text\n""\ntext\n')) == ["", "text"]


def test_a_huge_field_leaves_the_programs_own_limit_alone(tmp_path):
    assert read(saved(tmp_path / "a.csv", table(["word\n" * 300_000]))) == ["word\n" * 300_000]
    with pytest.raises(csv.Error, match="field larger"):
        list(csv.reader(io.StringIO("a" * 200_000)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id;body\n1;a\n", r"starts with \['id', 'body'\].*--field"),
        ("id,kind,body\n1,text,a\n2,text,b\n", "--field"),
        ("body\na\ntext\nb\n", "--field"),
        ("text,text\na,b\n", "line 1: .* more than once"),
    ],
)
def test_a_header_without_the_field_is_refused_before_anything_is_written(run, tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"a\.csv.*{message}"):
        run([saved(tmp_path / "a.txt", "a"), saved(tmp_path / "a.csv", content)], tmp_path / "out", skip_broken=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("after", [["b", "c"], ["b", "c,\nd"]], ids=["unquoted", "quoted"])
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"7", "1 cell"),
        (b"7,a,b", "3 cell"),
        (b'7,"open', "quote"),
        (b'7,"a "b" c"', "quote"),
        (b"7,caf\xe9", "not text in the file's encoding"),
        (b"7," + b"a" * 30_000, "more than 8,000 bytes"),
    ],
    ids=range(6),
)
def test_a_broken_row_is_named_and_costs_no_other(run, tmp_path, oracle, monkeypatch, row, problem, after):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)
    rest = table(after).partition("\n")[2]
    file = saved(tmp_path / "a.csv", table(["two\nlines"]).encode() + row + b"\n" + rest.encode() + b"last\n")
    with pytest.raises(BrokenRecordError, match=rf"a\.csv, line 4: .*{problem}"):
        run(file)
    folder = run(file, skip_broken=True).folder
    assert ids_in(folder) == list(map(oracle.encode, ["two\nlines", *after]))
    assert [each["line"] for each in skipped_in(folder)] == [4, 5 + rest.count("\n")]


@pytest.mark.parametrize("stretch", [1, 50, 1 << 16])
def test_cells_of_many_lines_keep_the_line_numbers(run, tmp_path, oracle, monkeypatch, stretch):
    monkeypatch.setattr(csv_reader, "_STRETCH_BYTES", stretch)
    rng = random.Random(0)
    texts = ["".join(rng.choices(["a", '"', ",", "\n", "\r", "\r\n"], k=900)) for _ in range(5)]
    lines = len(table(texts).splitlines())
    file = saved(tmp_path / "a.csv", table(texts) + '1,"open\n' + "2,b\n" * 200 + "last")
    folder = run(file, skip_broken=True).folder
    assert ids_in(folder) == list(map(oracle.encode, texts + ["b"] * 200))
    assert [each["line"] for each in skipped_in(folder)] == [lines + 1, lines + 202]


def test_the_lines_of_a_cell_that_is_too_long_are_not_taken_for_rows(run, tmp_path, oracle, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)
    folder = run(saved(tmp_path / "a.csv", table(["a", 'x,"y"\n' * 5000, "b"])), skip_broken=True).folder
    assert ids_in(folder) == [oracle.encode("a"), oracle.encode("b")]
    assert [each["line"] for each in skipped_in(folder)] == [3, 5003]
    with pytest.raises(ValueError, match="line 3: a quote is never closed"):
        run(saved(tmp_path / "b.csv", 'id,text\n1,a\n2,"b\n' + "3,c\n" * 5000), skip_broken=True)


def test_open_quotes_on_every_line_take_linear_time(run, tmp_path, monkeypatch):
    taken, take = [], csv_reader._Lines.__next__
    monkeypatch.setattr(csv_reader._Lines, "__next__", lambda lines: taken.append(1) or take(lines))
    folder = run(saved(tmp_path / "a.csv", "id,text\n1,a\n" + 'a","b\n' * 2000), skip_broken=True).folder
    assert len(taken) < 20_000 and "lines with it" in skipped_in(folder)[-1]["problem"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'id\ttext\n1\t"He began\n2\tmiddle\n3\tand ended"\n4\tz\n'),
        ("a.csv", 'id\ttext\r\n1\t"He began\r\n\r\n2\tmiddle\r\n3\tand ended"\r\n4\tz'),
        ("a.tsv", 'text\n"He began\nmiddle\nand ended"\nz\n'),
    ],
    ids=range(3),
)
def test_tsv_whose_quotes_may_swallow_rows(run, tmp_path, name, content):
    file = saved(tmp_path / name, content)
    with pytest.raises(ValueError, match=r"line 2: .*--format tsv .*--format tsv-unquoted"):
        run(file, skip_broken=True)
    assert len(read(file, format="tsv")) == 2
    assert read(file, format="tsv-unquoted") == ['"He began', "middle", 'and ended"', "z"]


def test_tsv_whose_quotes_are_just_text(tmp_path):
    texts = ['"Hello," she said', '"open', '"whole"']
    file = saved(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    with pytest.raises(BrokenRecordError, match=r"line 2: .*--format tsv-unquoted"):
        read(file)
    assert read(file, format="tsv-unquoted") == texts
