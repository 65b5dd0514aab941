"""Files that would give a wrong corpus are refused, with the cause."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import ids_in, json_array, json_lines, parquet, read, saved, table
from samples import MANUAL

from kernelproof import cli
from kernelproof.readers import records

TEXTS = ["one, two", 'a "b"\nc']


@pytest.mark.parametrize("name", ["part-00000", "a.txt", "a.csv.bak", "a.dat.gz"])
@pytest.mark.parametrize("field", ["text", "body"])
def test_records_under_another_name_are_not_read_as_prose(tmp_path, name, field):
    late = json.dumps({"html": "x" * 5000, field: TEXTS[0]}) + "\n" + json.dumps({field: TEXTS[1]})
    for format, content in [
        ("jsonl", json_lines(TEXTS, field)),
        ("jsonl", late),
        ("json", json_array(TEXTS, field)),
        ("csv", table(TEXTS, field=field)),
        ("csv", table(TEXTS, ";", field)),
        ("tsv", table(TEXTS, "\t", field)),
    ]:
        file = saved(tmp_path / name, content)
        with pytest.raises(ValueError, match=f"--format {format} "):
            read(file)
        assert read(file, format=format, field=field) == TEXTS
        assert read(file, format="text") == [content]


@pytest.mark.parametrize("name", ["part-3", "x.csv.1"])
@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("csv", 'Review Id,Review Text\n1,"a, b"\n2,c\n'),
        ("csv", "Review Text,Review Id\n" + "long " * 1000 + ",1\n"),
        ("csv", "Price ($);Why?\n" + "1,5;a, b\n" * 900),
        ("csv", "id, text\n1, a\n2, b\n"),
        ("csv", "1, a b\n2, c\n3, d\n"),
        ("csv", 'text\n"a, b"\n"c ""q"""\n'),
        ("csv", 'Review Text\nplain\n"a, b"\n'),
        ("tsv", "1\thello there\n2\tgeneral\n3\tfoo\n"),
        ("tsv", '1\t"open\n' + "2\tb\n" * 2000),
        ("jsonl", '"one, two"\n"three"\n'),
        ("jsonl", '["a", "b"]\n["c", "d"]\n'),
        ("jsonl", '[1, "a"]\r\n' * 900),
        ("json", '[["a", 1], ["b", 2]]'),
        ("tsv", ("1\t" + "long " * 1000 + "\n") * 3),
        ("csv", ("1, " + "long " * 20_000 + "\n") * 30),
        ("csv", ('1,"' + "a line\n" * 1000 + '"\n') * 9),
        ("jsonl", (json.dumps("long " * 1000) + "\n") * 2),
        ("jsonl", (json.dumps([1, "long " * 9000]) + "\n") * 9),
        ("json", json.dumps(["long " * 1000, "short"])),
    ],
    ids=range(19),
)
def test_records_of_other_shapes_are_not_read_as_prose(tmp_path, name, format, content):
    with pytest.raises(ValueError, match=f"--format {format} "):
        read(saved(tmp_path / name, content))


@pytest.mark.parametrize(
    "prose",
    [
        "Images, text, and sound\nOne, two, three\n",
        "text, as such\nis, too\n",
        "[1] A note",
        "{\\rtf1 a}",
        MANUAL[:5000],
        "Roses are red, they say\nViolets are blue, I hear\nSugar is sweet, at times\n",
        '"Hello," she said.\n"Goodbye," he said.\n',
        " \n = Robert Boulter = \n \n He is an English film , television and theatre actor . \n",
        "all: a\n\tcc a.c\n\tcc b.c\n\tcc c.c\n",
        "int a;\nint b;\nint c;\n",
        'import os\n"""A docstring."""\n',
        "# Colours\n# by hand\nA = 1\nB = [\n" + "    (1, 2, 3),\n" * 400,
        "\n\n".join(" ".join(MANUAL[at : at + 5000].split()) for at in range(0, 40_000, 5000)),
        "One line, " * 120_000,
        '"A quote, never closed\n' + "and a line\n" * 1000,
    ],
    ids=range(15),
)
def test_prose_is_not_taken_for_records(tmp_path, prose):
    assert read(saved(tmp_path / "notes", prose)) == [prose]


def test_a_field_is_not_given_in_vain(run, tmp_path, capsys):
    prose, unnamed = saved(tmp_path / "a.txt", "hello"), saved(tmp_path / "part-0", "text\nhello\n")
    rows, out = saved(tmp_path / "a.csv", table(TEXTS)), str(tmp_path / "out")
    for files in [prose], [rows, unnamed]:
        assert cli.main(["tokenize", *map(str, files), "--field", "text", "--out", out]) == 2
        assert "--format" in capsys.readouterr().err
    assert cli.main(["tokenize", str(rows), str(prose), "--field", "text", "--out", out, "--quiet"]) == 0
    assert len(ids_in(tmp_path / "out")) == 3
    with pytest.raises(ValueError, match="part-0 is read as plain text"):
        run([saved(tmp_path / "b.jsonl", json_lines(TEXTS, "body")), unnamed], field="body")


def test_a_parquet_column_is_found_as_a_headers_is(tmp_path):
    assert read(parquet(tmp_path / "a.parquet", TEXTS, "Text")) == TEXTS
    pq.write_table(pa.table({"Text": ["a"], "text": ["b"], "BODY": ["c"], "Body": ["d"]}), tmp_path / "b.parquet")
    assert read(tmp_path / "b.parquet") == ["b"]
    with pytest.raises(ValueError, match="needs one column 'body'"):
        read(tmp_path / "b.parquet", field="body")


def test_parquet_files_joined_end_to_end(tmp_path):
    first, second = (parquet(tmp_path / f"{text}.parquet", [text]).read_bytes() for text in "ab")
    with pytest.raises(ValueError, match="joined end to end"):
        read(saved(tmp_path / "both.parquet", first + second))
    assert read(parquet(tmp_path / "c.parquet", ["PAR1PAR1"], write_page_index=True)) == ["PAR1PAR1"]


def test_one_file_named_twice(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = saved(tmp_path / "a.jsonl", json_lines(TEXTS))
    (tmp_path / "soft.jsonl").symlink_to(file)
    os.link(file, "hard.jsonl")
    for again in "a.jsonl", "./a.jsonl", file, "soft.jsonl", "hard.jsonl":
        with pytest.raises(ValueError, match=r"a\.jsonl and .* are the same file"):
            run(["a.jsonl", again])
    assert len(run([file, saved(tmp_path / "copy.jsonl", file.read_bytes())])) == 4


def test_nothing_to_read(run, tmp_path):
    contents = {
        **{f"empty.{suffix}": "" for suffix in ("txt", "txt.gz", "jsonl", "json", "csv")},
        **{f"blank.{suffix}": "\ufeff \r\n\n" for suffix in ("txt", "jsonl.zst", "json", "tsv")},
        **{"header.csv": "id,text\n,\n", "array.json": "[ ]\n"},
    }
    files = [saved(tmp_path / name, content) for name, content in contents.items()]
    files.append(parquet(tmp_path / "a.parquet", pa.array([], pa.string())))
    for given in [*files, files]:
        with pytest.raises(ValueError, match="nothing to read"):
            run(given, tmp_path / "out", append_eot=True)
    assert not (tmp_path / "out").exists()
    assert ids_in(run([*files[2:5], saved(tmp_path / "a.txt", " " * 5000 + "a")]).folder)[0][-1] == 257


@pytest.mark.parametrize("suffix", ["txt", "txt.gz", "jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("length", [8100, 8750, 15_000, 100_000])
def test_the_limit_is_kept_wherever_the_blocks_end(run, tmp_path, monkeypatch, suffix, length):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)
    for texts in ["a" * length], ["b", "a" * length, "b"]:
        write = {"jsonl": json_lines, "json": json_array, "csv": table}.get(suffix, "\n".join)
        file = tmp_path / f"a.{suffix}"
        parquet(file, texts) if suffix == "parquet" else saved(file, write(texts))
        with pytest.raises(ValueError, match="8,000 bytes"):
            run(file)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_refusal_reads_no_further_than_the_limit(run, tmp_path, monkeypatch, name):
    """Reading to the end would find that the file is cut short."""
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 8000)
    start = {"a.jsonl": '{"text": "', "a.json": '[{"text": "', "a.csv": "text\n"}.get(name, "")
    file = saved(tmp_path / f"{name}.gz", start + "a" * (4 << 20))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="8,000 bytes"):
        run(file)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (bytes.fromhex("28b52ffd04a8090000615b6e8ca9"), {}, "zstd -d --long=31"),  # printf a | zstd --long=31
        (bytes.fromhex("28b52ffd01580709000061"), {}, "zstd dictionary"),
        ("ab".encode("utf-16-le"), {"encoding": "utf-16"}, "needs a byte order"),
        (b"PARE\x10\0\0\0", {}, "encrypted Parquet"),
        (b"\x1f\x9d\x90a\0", {}, "Unix compress"),
    ],
    ids=range(5),
)
def test_a_whole_file_is_not_called_damaged(tmp_path, content, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(saved(tmp_path / "a", content), **options)
    assert "is damaged" not in str(caught.value)


def test_a_deeply_nested_record_does_not_depend_on_its_neighbours(run, tmp_path):
    deep = '{"text": "a", "x": ' + "[" * 1010 + "]" * 1010 + "}\n"
    found = [
        ids_in(run(saved(tmp_path / "a.jsonl", deep + last), skip_broken=True, shard_bytes=1 << 20).folder)
        for last in ('{"text": "b"}', ' {"text": "b"}')
    ]
    assert found[0] == found[1]
