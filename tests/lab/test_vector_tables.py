"""Vectors from CSV, TSV and Parquet, as the usual tools write them."""

import numpy as np
import pandas as pd
import pytest

from kernelproof.lab import load_vectors

pytestmark = pytest.mark.filterwarnings("ignore:.*left out as ids")

X = np.random.default_rng(0).normal(size=(60, 3))
BYTES = np.random.default_rng(0).integers(50, size=(60, 32))
FRAME = pd.DataFrame(X, columns=["x", "y", "z"])
IDS = np.random.default_rng(1).permutation(1000)[:60]
WORDS = ["1984", "a, b", "café", "nan", *(f"word {number}" for number in range(56))]
TABLES = {
    "named": FRAME,
    "numbered": pd.DataFrame(X),
    "ids": FRAME.set_index(pd.Index(IDS, name="doc_id")).reset_index(),
    "shuffled index": FRAME.set_index(IDS),
    "words": pd.DataFrame(X, columns=["0", "1", "2"]).assign(word=WORDS),
    "lists": pd.DataFrame({"text": WORDS, "stars": IDS % 5, "embedding": X.tolist()}),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.csv", {}),
        ("v.csv", {"sep": ";", "decimal": ",", "encoding": "cp1252", "lineterminator": "\r\n"}),
        ("v.csv", {"encoding": "utf-8-sig", "quoting": 1}),
        ("v.tsv", {"sep": "\t", "encoding": "utf-16"}),
        ("v.parquet", {"row_group_size": 7}),
    ],
)
def test_what_pandas_writes(tmp_path, table, index, name, options):
    write = TABLES[table].to_parquet if name == "v.parquet" else TABLES[table].to_csv
    write(tmp_path / name, index=index, **options)
    assert load_vectors(tmp_path / name).tolist() == X.tolist()
    assert load_vectors(tmp_path / name, rows=1).tolist() == X[:1].tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"header": "x y z"}, {"delimiter": ", ", "header": "x, y, z"}, {"delimiter": ",", "header": "My vectors"}],
    ids=str,
)
def test_what_numpy_writes(tmp_path, options):
    np.savetxt(tmp_path / "v.csv", X, **options)
    assert load_vectors(tmp_path / "v.csv").tolist() == X.tolist()


@pytest.mark.parametrize("header", [True, False])
def test_whole_numbers(tmp_path, header):
    pd.DataFrame(BYTES).to_csv(tmp_path / "v.csv", index=False, header=header)
    assert load_vectors(tmp_path / "v.csv").tolist() == BYTES.tolist()


@pytest.mark.parametrize(
    "text",
    ["Title,\n\n0.5,1\n2,3.5\n,\n", "sep=;\n0,5;1\n2;3,5", '"a" "b"\n"1" 0.5 1\n"2" 2 3.5\n', "the 0.5 1\nof 2 3.5\n"],
    ids=["title", "sep", "R", "GloVe"],
)
def test_other_tools(tmp_path, text):
    (tmp_path / "v.csv").write_text(text)
    assert load_vectors(tmp_path / "v.csv").tolist() == [[0.5, 1], [2, 3.5]]


def test_rows_beyond_the_sample(tmp_path):
    x = np.random.default_rng(0).normal(size=(2100, 2)).astype("f4")
    pd.DataFrame({"v": list(x)}).to_parquet(tmp_path / "v.parquet")
    np.savetxt(tmp_path / "v.csv", x, delimiter=",")
    np.testing.assert_array_equal(load_vectors(tmp_path / "v.parquet", 2050), x[:2050], strict=True)
    np.testing.assert_array_equal(load_vectors(tmp_path / "v.csv", 2050), x[:2050])


def test_columns_that_are_left_out_are_named(tmp_path):
    TABLES["ids"].assign(word=WORDS).to_csv(tmp_path / "v.csv", index=False)
    with pytest.warns(UserWarning, match="v.csv: left out as ids or text: 'doc_id', 'word'$"):
        load_vectors(tmp_path / "v.csv")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "values"),
    [("key", X[:, 0] + 1), ("id", X[:, 0] + 1), ("label", IDS % 3), ("price_index", IDS), ("class", IDS % 2 == 0)],
)
def test_a_column_that_may_be_data_is_never_left_out(tmp_path, suffix, name, values):
    frame, path = FRAME.copy(), tmp_path / f"v.{suffix}"
    frame.insert(1, name, values)
    getattr(frame, f"to_{suffix}")(path, index=False)
    with pytest.raises(ValueError, match=rf"column '{name}' .* v\.{suffix}:x\+y\.\.z$"):
        load_vectors(path)
    assert load_vectors(f"{path}:x+y..z").tolist() == X.tolist()
    assert load_vectors(f"{path}:x..z").tolist() == frame.to_numpy(float).tolist()


@pytest.mark.parametrize(
    ("parts", "data", "choice"),
    [
        ((np.arange(60), BYTES), BYTES, "2..33"),
        ((IDS, BYTES), BYTES, "2..33"),
        ((IDS, X), X, "2..4"),
        ((X, IDS % 3), X, "1..3"),
    ],
)
def test_ids_or_labels_without_a_name_must_be_chosen_away(tmp_path, parts, data, choice):
    np.savetxt(tmp_path / "v.csv", np.column_stack(parts), delimiter=",")
    with pytest.raises(ValueError, match=f"looks like ids or labels.* v.csv:{choice}$"):
        load_vectors(tmp_path / "v.csv", rows=1)
    assert load_vectors(tmp_path / f"v.csv:{choice}").tolist() == data.tolist()


def test_one_of_several_columns_of_vectors_must_be_chosen(tmp_path):
    pd.DataFrame({"title": list(X + 1), "body": list(X)}).to_parquet(tmp_path / "v.parquet")
    with pytest.raises(ValueError, match=r"title, body\. Choose one, as in v\.parquet:title"):
        load_vectors(tmp_path / "v.parquet")
    assert load_vectors(tmp_path / "v.parquet:body").tolist() == X.tolist()
    with pytest.raises(ValueError, match="has no columns 'text'; it has title, body"):
        load_vectors(tmp_path / "v.parquet:text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no vectors"),
        ("x,y\n", "holds no vectors"),
        ("0,1,2\n5,3,9\n", "has 0, 1, 2 on line 1, which may be a header or a vector"),
        ("400,410\n0.5,0.25\n", "has 400, 410 on line 1, which may be a header"),
        ("NA,0.5\n1.5,2.5\n", "has 'NA' on line 1, in the column '1'"),
        ("x,y\n0.5,NA\n1.5,NA\n2.5,0.5\n", "has 'NA' on line 2, in the column 'y'"),
        ("x,y\n0.5,\n1.5,2.5\n", "has '' on line 2, in the column 'y'"),
        ("0.5,1.5\n2.5\n3.5,1.5\n", "has 1 cells on line 2, but 2"),
        ("1,234\t5\n2,500\t6\n", "has '1,234' on line 1, where the comma may mark decimals or thousands"),
        ("1.234;0,5\n", "has '1.234' on line 1"),
        ("a,0.5\nb,1.5\nTotal,2.0\n", "has the columns' totals on line 3"),
        ('0.5\t"a\n1.5\tb"\n2.5\tc\n', "has a quoted cell, up to line 2"),
        ("a,b\nc,d\n", "has no column of numbers"),
        ('v\n"[1, 2]"\n"[3]"\n', "has dimension 2 at first but 1 in line 3"),
        ({"v": [[1.0], None]}, "has no vector in row 1"),
        ({"v": [[1], [None]]}, "has NaN or infinity in row 1"),
        ({"x": [0.5, None]}, "has NaN or infinity in row 1"),
        ({"x": np.zeros(0)}, "holds no vectors"),
    ],
)
def test_an_unclear_or_damaged_table_is_refused_with_the_place(tmp_path, content, message):
    if isinstance(content, str):
        (path := tmp_path / "v.csv").write_text(content)
    else:
        pd.DataFrame(content).to_parquet(path := tmp_path / "v.parquet")
    with pytest.raises(ValueError, match=f"^vectors: {path.name} {message}"):
        load_vectors(path)
