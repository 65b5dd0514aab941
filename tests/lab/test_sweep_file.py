"""A sweep's YAML file, as people write and save it."""

import re

import pytest
from tiny_notebooks import write_notebook

from kernelproof.lab.sweep.plan import Sweep
from kernelproof.lab.sweep.request import read_request

PARAMETERS = "rows: int = None\nshape: list[int] = None\nfast = True\nnote = ''\ncorpus: str = None\nother = None"
PARAMETERS += "\nmine: 'Path' = None"
FILE = """# größer
notebook: example
profile: quick
grid:
  rows: [1e6, null]
  shape:
    - [1, 2]
parameters:
  device: cpu
  fast: no
  note: no
  other: "1.10"
  corpus: texts\\new.txt
"""


@pytest.fixture
def points(project, tmp_path, monkeypatch):
    write_notebook(project, "10_example", parameters=PARAMETERS)
    (tmp_path / "mine" / "texts").mkdir(parents=True)
    (tmp_path / "mine" / "texts" / "new.txt").write_text("some text")
    monkeypatch.chdir(tmp_path)

    def read(text, encoding="utf-8", **options):
        (path := (tmp_path / "mine" / "sweep.yaml").relative_to(tmp_path)).write_bytes(text.encode(encoding))
        sweep = Sweep(project, read_request(path).with_options(**options))
        return [{k: v for k, v in point.job.parameters.items() if k != "label"} for point in sweep.points]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_values_arrive_as_the_notebook_types_them(points, encoding):
    fixed = {"corpus": "mine/texts/new.txt", "device": "cpu", "fast": False, "note": "no", "other": "1.10"}
    expected = [fixed | {"profile": "quick", "rows": rows, "shape": [1, 2]} for rows in (1_000_000, None)]
    assert repr(points(FILE.replace("\n", "\r\n"), encoding)) == repr(expected)


@pytest.mark.parametrize("text", ["007", "no", "1e3", "1.10", "2024-01-01"])
def test_text_that_yaml_would_type_stays_text(points, text):
    assert points(FILE.replace("note: no", f"note: {text}"))[0]["note"] == text


def test_only_a_path_is_looked_for_beside_the_file(points, tmp_path):
    (tmp_path / "mine" / "1e6").touch()
    (point, _) = points(FILE.replace("note: no", "note: texts/new.txt\n  mine: texts/new.txt"))
    assert (point["rows"], point["note"], point["mine"]) == (1_000_000, "texts/new.txt", "mine/texts/new.txt")
    with pytest.raises(FileNotFoundError, match="corpus"):
        points(FILE, given=[("corpus", "texts/new.txt")])


def test_the_command_line_wins(points):
    found = points(FILE, grid=["fast=true,false"], given=[("rows", "3")], profile="full")
    assert [(p["fast"], p["rows"], p["profile"]) for p in found] == [(True, 3, "full"), (False, 3, "full")]


def test_an_axis_may_be_written_as_on_the_command_line(points):
    assert [point["rows"] for point in points(FILE.replace("[1e6, null]", "1, 2"))] == [1, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grid:", "gird:", "line 4: unknown key gird. Did you mean grid?"),
        ("notebook:", "notebok:", "line 2: unknown key notebok. Did you mean notebook?"),
        ("profile: quick", "notebook: other", "line 3: notebook is given twice"),
        ("[1e6, null]", "1,,2", "line 5: rows: a value is missing"),
        ("[1e6, null]", "[[[1]]]", "line 5: expected a value or a list for rows"),
        ("fast: no", f"fast: {[0] * 1001}", "line 10: expected a value or a list for fast, with at most 1,000 items"),
        ("rows:", "row:", "Did you mean rows?"),
        ("note: no", "fast: yes", "line 11: fast is given twice"),
        ("fast: no", "fast:", "fast: expected true or false, got nothing"),
        ("1e6", "010", "rows: expected a whole number, got '010'"),
        ("1e6", "[1]", "rows: expected a whole number"),
        ("[1e6, null]", "[]", "rows: has no values"),
        ("[1e6, null]", "&loop [*loop]", "nested too deeply"),
        ("[1e6, null]", "{from: 1}", "line 5: expected a value or a list"),
        ("texts\\new.txt", '"texts\\new.txt"', "line 13: in double quotes a backslash"),
        ("texts\\new.txt", '"C:\\Users\\me.txt"', "line 13: in double quotes a backslash"),
        ("  rows", "\trows", "line 5: YAML is indented with spaces"),
        ("notebook: example", "", "say which notebook"),
        ("notebook: example", "notebook: [a, b]", "takes one value"),
        (FILE, "- a list", "expected lines of `name: value`"),
        ("# größer", "#" * 100_000, "at most 100,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_file_is_refused_with_its_cause(points, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        points(FILE.replace(old, new))


def test_a_legacy_encoding_is_refused(points):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        points(FILE, "cp1252")
