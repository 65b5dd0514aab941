import pytest

from kernelproof.lab.parameters import distribute, typed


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
    assert repr(typed("x", text, default)) == repr(expected)


@pytest.mark.parametrize(("text", "default"), [("1.5", 1), ("true", 1), ("1", True), ("fast", 0.5), ("1,two", [4])])
def test_wrong_types_are_refused(text, default):
    with pytest.raises(ValueError, match="-p x: expected"):
        typed("x", text, default)


def test_a_file_whose_name_looks_like_a_number_stays_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").touch()
    assert typed("corpus", "2024", None) == "2024"


def test_only_the_notebooks_that_declare_a_parameter_get_it():
    assert distribute([("seed", "4")], {"a": {"seed": 0}, "b": {}}) == {"a": {"seed": 4}, "b": {}}
