"""Files from inside pinned releases on PyPI, since a machine that runs the tests may reach nothing else."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from filelock import FileLock

from kernelproof.bpe.vocab import disk_cache


def store():
    """The folder for all that the tests fetch or make of it. A copy serves a machine without PyPI."""
    folder = Path(os.environ.get("KERNELPROOF_TEST_RANK_FILES") or disk_cache.folder() / "rank-files")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def made_once(path, write):
    """`path`, which one process makes with `write(draft)` while the others wait."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if not path.exists():
                write(draft := Path(scratch, path.name))
                draft.rename(path)
    return path


def fetch(requirement, *patterns, sdist=False):
    """A folder with the files that match the glob `patterns`, at their paths in the wheel or below the sdist's top."""

    def write(folder):
        with tempfile.TemporaryDirectory() as scratch:
            root = (_unpacked_sdist if sdist else _unpacked_wheel)(requirement, Path(scratch))
            for pattern in patterns:
                if not (files := [path for path in root.glob(pattern) if path.is_file()]):
                    raise FileNotFoundError(f"{requirement} holds no {pattern}")
                for file in files:
                    (target := folder / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target)

    digest = hashlib.sha256(repr((patterns, sdist)).encode()).hexdigest()[:8]
    return made_once(store() / "packages" / f"{requirement.replace('==', '-')}-{digest}", write)


def _unpacked_wheel(requirement, scratch):
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
    shutil.unpack_archive(next(scratch.glob("*.whl")), scratch / "files", "zip")
    return scratch / "files"


def _unpacked_sdist(requirement, scratch):
    """`pip download` would run the build backend. uv's lock file only says where the archive is."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-deps", "--format=pylock.toml"]
    lock = subprocess.run(command, input=requirement, stdout=subprocess.PIPE, text=True, check=True).stdout
    sdist = tomllib.loads(lock)["packages"][0]["sdist"]
    archive, _ = urllib.request.urlretrieve(sdist.get("url") or Path(sdist["path"]).resolve().as_uri(), scratch / "tar")
    shutil.unpack_archive(archive, scratch / "files", "gztar", filter="data")
    return next((scratch / "files").iterdir())
