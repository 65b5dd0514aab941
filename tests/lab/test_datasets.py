import huggingface_hub as hub
import pandas as pd
import pytest
from corpus_files import json_array, json_lines, parquet, saved, table

from kernelproof.lab import load_corpus

RAW = " \n = Café = \n\nπ is 3.14\u2028and\x0cmore 🙂\n"
TEXT = " = Café = \nπ is 3.14\u2028and\x0cmore 🙂"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "mine.txt"
    path.write_bytes((mark + RAW.replace("\n", newline)).encode(encoding))
    corpus = load_corpus(path)
    assert (corpus.name, corpus.text) == ("mine.txt", TEXT)
    assert "not WikiText" in corpus.note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b" \r\n\n", "holds no text"),
        (
            "café au lait".encode("cp1252"),
            "line 1: it has bytes that are not text .* -p corpus .*bad.txt:encoding=cp1252",
        ),
        ("plain".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"text " * 1000 + b"\0", "it is binary"),
    ],
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"corpus: .*bad.txt.*{message}"):
        load_corpus(tmp_path / "bad.txt")


def test_every_format_gives_the_same_text(tmp_path):
    rows = RAW.split("\n")
    files = [
        saved(tmp_path / "a.txt.gz", RAW),
        saved(tmp_path / "a.jsonl.zst", json_lines(rows)),
        saved(tmp_path / "a.json", json_array(rows)),
        saved(tmp_path / "a.csv", table(rows, ";")),
        saved(tmp_path / "a.tsv", table(rows, "\t")),
        parquet(tmp_path / "a.parquet", rows),
    ]
    assert {load_corpus(file).text for file in files} == {TEXT}


def test_options_follow_the_path_and_errors_say_so(tmp_path):
    file = saved(tmp_path / "12:00 part-0", table(["café", "b"], field="body").encode("cp1252"))
    given = str(file)
    for option, hint in ("format=csv", "format=csv"), ("field=body", "field=NAME"), ("encoding=cp1252",) * 2:
        with pytest.raises(ValueError, match=f"-p chinese {given}:{hint}$"):
            load_corpus(given, "chinese")
        given += f":{option}"
    assert load_corpus(given).text == "café\nb"
    with pytest.raises(FileNotFoundError, match=":field="):
        load_corpus(f"{file}:column=body")


def test_long_text_needs_no_line_ends_and_a_lone_surrogate_is_replaced(tmp_path):
    assert load_corpus(saved(tmp_path / "a.txt", "水" * 3_000_000)).text == "水" * 3_000_000
    assert load_corpus(saved(tmp_path / "a.jsonl", r'{"text": "a\ud800"}')).text == "a\ufffd"


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file .*absent\.txt"):
        load_corpus(tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="is a folder"):
        load_corpus(tmp_path)


def test_the_hubs_rows_give_the_same_text_as_a_file(tmp_path, monkeypatch):
    rows = [f"{line}\n" if line.strip() else "" for line in RAW.split("\n")]
    pd.DataFrame({"text": rows}).to_parquet(tmp_path / "test.parquet")
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: str(tmp_path / "test.parquet"))
    corpus = load_corpus()
    assert (corpus.name, corpus.text, corpus.note) == ("WikiText-103 test", TEXT, "")


def test_without_the_hub_pythons_manual_stands_in_and_says_so(monkeypatch):
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    corpus = load_corpus()
    assert len(corpus.text) > 300_000
    assert "could not be fetched" in corpus.note
