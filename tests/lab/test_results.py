import json
import math

import pandas as pd
import pytest

from kernelproof.lab import Results, display
from kernelproof.lab.results import load_results
from kernelproof.lab.results.store import replace_folder

AWKWARD = [
    "NA",
    "",
    "=1+1",
    "'quoted",
    "-x",
    "007",
    "nan",
    "a\nb",
    "a\r\nb",
    "\r",
    '"',
    " a,b ",
    "\0",
    "é🙂",
    "x" * 200_000,
]


def stored(table):
    return Results.from_files(Results({}, {"t": table}).to_files()).tables["t"]


def test_text_stays_text():
    assert list(stored(pd.DataFrame({"text": AWKWARD}))["text"]) == AWKWARD


def test_a_spreadsheet_sees_no_formula():
    files = Results({}, {"t": pd.DataFrame({"text": ["=1+1"], "n": [-1]})}).to_files()
    assert files["t.csv"].splitlines() == [b"text,n", b"'=1+1,-1"]


@pytest.mark.parametrize("rows", [3, 0])
def test_numbers_keep_their_type_and_every_digit(rows):
    table = pd.DataFrame(
        {
            "count": [1, -2, 2**60 + 1],
            "seconds": [0.1 + 0.2, math.inf, math.nan],
            "equal": [True, False, True],
            "gaps": pd.array([1, None, 3], dtype="Int64"),
        }
    )[:rows]
    pd.testing.assert_frame_equal(stored(table), table, check_exact=True, check_dtype=rows > 0)


def test_html_tables_show_text_as_it_is(shown):
    display.table(pd.DataFrame({"text": ["<b>$1 & $2</b>" + "x" * 100]}))
    assert "&lt;b&gt;$1 &amp; $2&lt;/b&gt;" + "x" * 100 in shown[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"manifest.json": json.dumps({"format_version": 2}).encode()}, "format version 2 .* update kernelproof"),
        ({"manifest.json": b"{"}, "cannot read the results"),
        ({"t.csv": b"other\n1\n"}, "columns that the manifest lists"),
    ],
)
def test_unreadable_results_are_refused(tmp_path, damage, message):
    replace_folder(tmp_path / "nb", Results({}, {"t": pd.DataFrame({"n": [1]})}).to_files() | damage)
    with pytest.raises(ValueError, match=message):
        load_results(tmp_path / "nb")
