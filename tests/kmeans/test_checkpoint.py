import errno
import json
import os
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from kmeans_fits import assert_same_bits, assert_same_fit, chunks_of
from kmeans_oracles import blobs
from marks import thorough
from real_ranks import outcomes

from kernelproof import KMeans
from kernelproof.kmeans.chunked.checkpoint import Checkpoint
from kernelproof.kmeans.chunked.steps import ChunkedSteps

X = blobs(120, 3, 4, spread=6)
OPTIONS = {"n_clusters": 4, "max_iter": 4, "random_state": 0, "device": "cpu", "checkpoint_interval": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.checkpoint"


def fit(path, x=X, weights=None, **options):
    return KMeans(**OPTIONS | options, checkpoint=path).fit(x, sample_weight=weights)


@pytest.fixture
def versions(monkeypatch):
    """The file after each write."""
    seen, write = [], Checkpoint._write

    def keep(checkpoint, state):
        write(checkpoint, state)
        seen.append(checkpoint._path.read_bytes())

    monkeypatch.setattr(Checkpoint, "_write", keep)
    return seen


@pytest.mark.parametrize("dtype", [torch.float64, thorough(torch.bfloat16)])
def test_a_fit_goes_on_from_every_point_to_the_same_bits(path, versions, monkeypatch, device, dtype):
    x = torch.tensor(np.stack([blobs(120, 3, 4, spread=0.1), X])).to(dtype)
    options = {"init": "random", "n_init": 2, "device": device}
    with chunks_of(70):
        expected = fit(path, x, **options)
        assert expected.n_iter_[0] < expected.n_iter_[1]
        updates, update = [], ChunkedSteps.update
        monkeypatch.setattr(ChunkedSteps, "update", lambda steps: updates.append(1) or update(steps))
        work_left = []
        for version in versions.copy():
            path.write_bytes(version)
            updates.clear()
            assert_same_bits(fit(path, x, **options), expected)
            work_left.append(len(updates))
    assert len(work_left) == 10 and work_left == sorted(work_left, reverse=True) and work_left[-1] == 0
    assert_same_fit(expected, fit(None, x, **options), bits=False)


@pytest.mark.parametrize("during", ["replace", thorough("fsync")])
def test_a_real_kill_during_a_write(path, tmp_path, during):
    options = OPTIONS | {"n_init": 2, "tol": None}

    def work(group, x):
        calls, real = [], getattr(os, during)

        def dying(*given):
            calls.append(1)
            return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 8 else real(*given)

        setattr(os, during, dying)
        with chunks_of(50):
            KMeans(**options, checkpoint=path).fit(x)

    assert outcomes(1, work, X)[0].exit_code == -signal.SIGKILL
    assert json.loads(np.load(path)["header"].tobytes())["state"]["progress"][0] == 1
    with chunks_of(50):
        assert_same_bits(fit(path, **options), fit(tmp_path / "unbroken", **options))


@pytest.mark.parametrize(
    "seed", [lambda: None, lambda: np.random.RandomState(1), lambda: np.random.Generator(np.random.MT19937(1))]
)
def test_later_initializations_come_from_the_stored_generator(path, versions, seed):
    expected = fit(path, n_init=3, max_iter=1, random_state=seed())
    last = versions[-1]
    path.write_bytes(versions[0])
    assert_same_bits(fit(path, n_init=3, max_iter=1, random_state=seed()), expected)
    path.write_bytes(last)
    with pytest.raises(ValueError, match="random_state was"):
        fit(path, n_init=3, max_iter=1, random_state=np.random.default_rng(2))


def test_the_chunks_may_change_between_attempts(path, versions):
    expected = fit(path, weights=np.arange(120))
    path.write_bytes(versions[2])
    with chunks_of(33):
        assert_same_fit(fit(path, np.asfortranarray(X), np.arange(120)), expected, bits=False)


def test_between_intervals_only_the_start_and_the_end_are_written(path, versions):
    fit(path, checkpoint_interval=3600)
    assert len(versions) == 2


def changed(row, values):
    x = X.copy()
    x[row] = values
    return x


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": changed(77, np.nextafter(X[77], 99))}, "checksum"),
        ({"x": changed(77, X[77] * [-1, -1, 1])}, "checksum"),
        ({"x": changed([5, 6], X[[6, 5]])}, "checksum"),
        ({"x": X[:, ::-1]}, "checksum"),
        ({"weights": np.arange(120)}, "sample_weight"),
        ({"x": X[1:]}, "shape of x"),
        ({"x": X.astype("f4")}, "dtype of x"),
        *(
            ({name: value}, name)
            for name, value in {
                "n_clusters": 5, "init": X[:4], "n_init": 2, "max_iter": 2, "tol": 0, "random_state": 1,
                "metric": "cosine", "exact": False,
            }.items()
        ),
    ],
)  # fmt: skip
def test_another_fit_s_checkpoint_is_refused_and_kept(path, change, named):
    fit(path, max_iter=1)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"is from another fit: .*{named}.* was"):
        fit(path, **{"max_iter": 1} | change)
    assert path.read_bytes() == before


def test_damage_is_reported_or_harmless(path):
    expected, good = fit(path, max_iter=1), path.read_bytes()
    centre = good.index(expected.cluster_centers_.tobytes())
    for bad in (b"", b"my notes", good[:-30], good[:centre] + b"\x01\x02" + good[centre + 2 :]):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"fit\.checkpoint is damaged, or is not a k-means checkpoint"):
            fit(path, max_iter=1)
        assert path.read_bytes() == bad
    for place in range(0, len(good), 47):
        path.write_bytes(good[:place] + bytes([good[place] ^ 0x11]) + good[place + 1 :])
        with suppress(ValueError):
            assert_same_bits(fit(path, max_iter=1), expected)


def test_a_later_format_and_a_pickle_are_refused(path):
    later = json.dumps({"format": "kernelproof.kmeans checkpoint", "version": 3}).encode()
    for header, message in ((np.frombuffer(later, "u1"), "format version 3"), (np.array([{}]), "allow_pickle")):
        with path.open("wb") as file:
            np.savez(file, header=header)
        with pytest.raises(ValueError, match=message):
            fit(path)


def test_a_full_disk_keeps_the_last_checkpoint(path, versions, monkeypatch):
    def fsync(_):
        if len(versions) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="cannot be written: No space"):
        fit(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == versions[-1]


def test_a_path_through_the_home_folder_and_a_link(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(path)
    fit("~/link", max_iter=1)
    assert (tmp_path / "link").is_symlink() and path.is_file()


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"checkpoint .* cannot be written"):
        fit(tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError, match="must name a file"):
        fit(tmp_path)
    with pytest.raises(TypeError, match="checkpoint must be a path"):
        fit(True)
    with pytest.raises(ValueError, match="checkpoint_interval must be finite"):
        fit(tmp_path / "file", checkpoint_interval=-1)
