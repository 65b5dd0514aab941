import pytest
from nbformat.v4 import new_code_cell

from kernelproof.lab.parameters import declared, split
from kernelproof.lab.results.provenance import portable
from kernelproof.lab.runner.notebooks import Notebook
from kernelproof.lab.runner.plan import distribute


def notebook(source):
    return Notebook(None, [source], 2, declared([new_code_cell(source, metadata={"tags": ["parameters"]})]))


def read_as(declaration, text):
    return distribute([("x", text)], [notebook(f"x{declaration}")])[0]["x"]


@pytest.mark.parametrize(
    ("text", "default", "expected"),
    [
        ("false", True, False),
        ("1e6", 1, 1_000_000),
        ("2", 0.5, 2.0),
        ("007", "name", "007"),
        ("[1,2]", [4], [1, 2]),
        ("256, 512", [4], [256, 512]),
        ("256", (4,), [256]),
        ("[a, b]", ["x"], ["a", "b"]),
        ("[]", [4], []),
        ("[256, 512]", None, [256, 512]),
        ("256,512", None, [256, 512]),
        ("none", None, None),
        ("cuda:1", None, "cuda:1"),
        ("12", None, 12),
    ],
)
def test_values_arrive_as_what_they_are(text, default, expected):
    assert repr(read_as(f" = {default!r}", text)) == repr(expected)


@pytest.mark.parametrize(("text", "default"), [("1.5", 1), ("true", 1), ("1", True), ("fast", 0.5), ("1,two", [4])])
def test_wrong_types_are_refused(text, default):
    with pytest.raises(ValueError, match="-p x: expected"):
        read_as(f" = {default!r}", text)


@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        (" = None", "2024", 2024),
        (" = None", "none", None),
        (": str = None", "2024", "2024"),
        (": list[int] = None", "256,512", [256, 512]),
        (": list[str] = None", "a,b.npy", ["a", "b.npy"]),
        (": list[str] = None", "'a,b.npy'", ["a,b.npy"]),
        (": str | list[str] = None", "[a]", ["a"]),
        (": str | list[str] = None", "[a].txt", "[a].txt"),
    ],
)
def test_a_file_of_that_name_changes_nothing(tmp_path, monkeypatch, declaration, text, expected):
    monkeypatch.chdir(tmp_path)
    assert read_as(declaration, text) == expected
    (tmp_path / text).touch()
    assert read_as(declaration, text) == expected


def test_the_manifest_cuts_paths_by_parameter_and_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/b").mkdir(parents=True)
    given = {"corpus": "absent/b", "files": ["a/b"], "note": "a/b", "model": "a/b", "mine": ["/a/b", "~me/b", "../b"]}
    assert portable(given) == {"corpus": "b", "files": ["b"], "note": "a/b", "model": "a/b", "mine": ["b"] * 3}


def test_a_corpus_is_a_file_even_without_an_annotation():
    assert notebook("corpus = None").parameters["corpus"].parse("2024") == "2024"


def test_only_the_notebooks_that_declare_a_parameter_get_it():
    assert distribute([("seed", "4")], [notebook("seed = 0"), notebook("")]) == [{"seed": 4}, {}]


@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        (": int = None", "1e6", 1_000_000),
        (": int = None", "none", None),
        (": float | None = None", "2", 2.0),
        (": int | float = 1", "2", 2),
        (": bool = None", "no", False),
        (": str = None", "007", "007"),
        (": str = None", "no", "no"),
        (": str = None", "1e3", "1e3"),
        (": str = 'a'", "none", "none"),
        (": 'Optional[str]' = 'a'", "none", None),
        (": list[int] | None = None", "1e3, 8", [1000, 8]),
        (": list[int] = None", "(1, 2,)", [1, 2]),
        (": list[int] = None", "256", [256]),
        (": list[str] = []", "1.10,it's,'a,b'", ["1.10", "it's", "a,b"]),
        (": str | list[str] | None = None", "a.npy", "a.npy"),
        (": str | list[str] | None = None", "[a.npy, b.npy]", ["a.npy", "b.npy"]),
        (": int | list[int] = 1", "1,2", [1, 2]),
        (": 'Path' = None", "12", "12"),
        (": complex = None", "12", 12),
    ],
)
def test_an_annotation_gives_the_type(declaration, text, expected):
    assert repr(read_as(declaration, text)) == repr(expected)


@pytest.mark.parametrize(
    ("declaration", "text", "message"),
    [
        (": float = None", "abc", "a number, got 'abc'"),
        (": int = 1", "none", "a whole number"),
        (": int = None", "{[1]}", "a whole number"),
        (": list[int] = None", "foo", "a list of whole numbers"),
        (": list[int] = None", "[1,2", "a list of whole numbers"),
        (": list[int] = None", "1,000,8", "a list of whole numbers"),
        (": int | list[int] = 1", "1.5", "a whole number or a list of whole numbers"),
    ],
)
def test_an_annotation_refuses_other_types(declaration, text, message):
    with pytest.raises(ValueError, match=f"-p x: expected {message}"):
        read_as(declaration, text)


def test_commas_in_brackets_and_quotes_do_not_split():
    assert split("""[1,2], [3, "]"],"a,b",C:\\it's""") == ["[1,2]", '[3, "]"]', "a,b", "C:\\it's"]
