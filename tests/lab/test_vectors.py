import io

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from kernelproof.lab import load_vectors
from kernelproof.lab.vectors import vector_files

VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3)


def fvecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + np.asarray(row, "<f4").tobytes() for row in rows)


def torch_saved(zipped):
    torch.save(torch.tensor(VECTORS), file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def saved(save, array):
    save(file := io.BytesIO(), array)
    return file.getvalue()


SAVERS = {
    "npz": lambda arrays, path: np.savez_compressed(path, **arrays),
    "safetensors": lambda arrays, path: save_file({name: torch.tensor(x) for name, x in arrays.items()}, path),
    "pt": lambda arrays, path: torch.save({name: torch.tensor(x) for name, x in arrays.items()}, path),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_the_only_matrix_is_taken_and_one_of_several_must_be_chosen(tmp_path, suffix):
    path = tmp_path / f"v.{suffix}"
    SAVERS[suffix]({"ids": np.arange(4), "train": VECTORS}, path)
    np.testing.assert_array_equal(load_vectors(path, rows=3), VECTORS[:3], strict=True)
    SAVERS[suffix]({"test": VECTORS[:2] + 1, "train": VECTORS}, path)
    with pytest.raises(ValueError, match=rf"test \[2, 3\], train \[4, 3\]\. Choose one, as in v\.{suffix}:test$"):
        load_vectors(path)
    assert load_vectors(f"{path}:train").tolist() == VECTORS.tolist()
    with pytest.raises(ValueError, match="has no array 'tran'; it holds test"):
        load_vectors(f"{path}:tran")


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_as_they_are_saved(tmp_path, zipped):
    weight = torch.nn.Parameter(torch.tensor(VECTORS).bfloat16())
    for content, choice in [(weight, ""), ({"step": 3, "model": {"a": weight, "b": [weight.T]}}, ":model.a")]:
        torch.save(content, tmp_path / "v.pth", _use_new_zipfile_serialization=zipped)
        np.testing.assert_array_equal(load_vectors(f"{tmp_path}/v.pth{choice}"), VECTORS, strict=True)


def test_a_torch_file_runs_no_code(tmp_path):
    class Folder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    torch.save({"x": torch.tensor(VECTORS), "other": Folder()}, tmp_path / "v.pt")
    with pytest.raises(ValueError, match="other objects, whose loading could run code"):
        load_vectors(tmp_path / "v.pt")
    assert not (tmp_path / "made").exists()


def test_bvecs(tmp_path):
    (tmp_path / "v.bvecs").write_bytes(b"\3\0\0\0\1\2\xff" * 2 + b"\3\0\0\0abc")
    np.testing.assert_array_equal(load_vectors(tmp_path / "v.bvecs", 2), np.array([[1, 2, 255]] * 2, "u1"), strict=True)


@pytest.mark.parametrize("stored", [VECTORS, VECTORS.astype(">f8"), np.asfortranarray(VECTORS), VECTORS.astype("u1")])
def test_npy_in_any_layout(tmp_path, stored):
    np.save(tmp_path / "v.npy", stored)
    loaded = load_vectors(tmp_path / "v.npy", rows=3)
    assert loaded.tolist() == VECTORS[:3].tolist()
    assert (loaded.dtype.isnative, loaded.flags.writeable, loaded.itemsize) == (True, True, stored.itemsize)


def test_fvecs(tmp_path):
    (tmp_path / "v.FVECS").write_bytes(fvecs(VECTORS))
    assert load_vectors(tmp_path / "v.FVECS").tolist() == VECTORS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.npy", VECTORS[0], r"has shape \(3,\)"),
        ("v.npy", VECTORS[:0], "holds no vectors"),
        ("v.npy", VECTORS.astype(complex), "has dtype complex128"),
        ("v.npy", VECTORS.astype(object), "is not a whole .npy file"),
        ("v.npy", np.array([[0, 1], [np.nan, 2]]), "has NaN or infinity in row 1"),
        ("v.npy", b"", "is not a whole .npy file"),
        ("v.npy", b"1,2,3\n4,5,6\n", "is not a whole .npy file"),
        ("v.npy", b"\x93NUMPY\x01\x00\x0a\x00{'descr': ", "is not a whole .npy file"),
        ("v.fvecs", b"", "is cut short"),
        ("v.fvecs", fvecs(VECTORS)[:-4], "is cut short"),
        ("v.fvecs", fvecs([[1, 2, 3], [1], [2]]), "has dimension 3 in row 0 but 1 in row 1"),
        ("v.npy", saved(np.save, VECTORS) * 2, "has 176 bytes after its first array"),
        ("v.npz", saved(np.savez, VECTORS) * 2, "holds more than one save"),
        ("v.npz", saved(np.savez, VECTORS) + saved(np.save, VECTORS), "holds more than one save"),
        *[("v.pt", torch_saved(a) + torch_saved(b), "holds more than one save") for a in (0, 1) for b in (0, 1)],
        ("v.parquet", saved(lambda file, x: pd.DataFrame(x).to_parquet(file), VECTORS) * 2, "is several Parquet"),
        ("v.bvecs", fvecs(VECTORS), "is cut short or not .bvecs"),
        ("v.npz", saved(np.savez, VECTORS)[:-9], "is not a whole .npz file"),
        ("v.npz", saved(np.savez, VECTORS.astype(object)), "is not a whole .npz file of numbers"),
        ("v.npz", saved(np.savez, VECTORS[0]), r"has no array of shape \[N, d\]; it holds arr_0 \[3\]"),
        ("v.safetensors", b"1,2,3", "is not a whole .safetensors file"),
        ("v.pt", b"", "is not a whole file of tensors"),
        ("v.parquet", b"PAR1", "is not a whole Parquet file"),
        ("v.h5", b"1,2", "is not a file of a known kind: .npy, "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        np.save(tmp_path / name, content)
    with pytest.raises(ValueError, match=f"^vectors: {name} {message}"):
        load_vectors(tmp_path / name)


def test_the_parameter_takes_one_file_or_several(tmp_path):
    (tmp_path / "a,b.npy").touch()
    assert len(vector_files(str(tmp_path / "a,b.npy"))) == 2
    assert vector_files(f'"{tmp_path}/a,b.npy"') == vector_files(tmp_path / "a,b.npy") == [tmp_path / "a,b.npy"]
    assert [file.name for file in vector_files("one.npy, two.fvecs,")] == ["one.npy", "two.fvecs"]
    assert len(vector_files(",".join(f"/{number}.npy" for number in range(99)))) == 99
    assert len(vector_files("a.npy," + "b" * 255)) == 2
    assert [file.name for file in vector_files("a.npz:train,a.npz:test")] == ["a.npz:train", "a.npz:test"]
    (tmp_path / "a.npz").touch()
    assert len(vector_files(f"{tmp_path}/a.npz:train,b.npy")) == 2
    with pytest.raises(ValueError, match="must differ"):
        vector_files(["a/v.npy", "b/v.npy"])
    with pytest.raises(TypeError, match="expected paths"):
        vector_files(7)
