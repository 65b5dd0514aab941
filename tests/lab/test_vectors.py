import numpy as np
import pytest

from kernelproof.lab import load_vectors
from kernelproof.lab.vectors import vector_files

VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3)


def fvecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + np.asarray(row, "<f4").tobytes() for row in rows)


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
        ("v.csv", b"1,2", "is not a .npy or .fvecs file"),
    ],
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
    assert vector_files(str(tmp_path / "a,b.npy")) == [tmp_path / "a,b.npy"]
    assert [file.name for file in vector_files("one.npy, two.fvecs,")] == ["one.npy", "two.fvecs"]
    assert len(vector_files(",".join(f"/{number}.npy" for number in range(99)))) == 99
    assert len(vector_files("a.npy," + "b" * 255)) == 2
    with pytest.raises(ValueError, match="must differ"):
        vector_files(["a/v.npy", "b/v.npy"])
    with pytest.raises(TypeError, match="expected paths"):
        vector_files(7)
