"""Which code and which machine made a result. Nothing here names a path, a user or a host."""

import contextlib
import hashlib
import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kernelproof.gpu.device import gpu_facts
from kernelproof.lab.bench.host import usable_cores
from kernelproof.lab.parameters import is_path

PACKAGES = (
    *("torch", "triton", "cupy-cuda12x", "cupy-cuda13x", "numpy", "pandas", "pyarrow", "seaborn", "papermill"),
    *("tiktoken", "tokenizers", "transformers", "scikit-learn", "nvidia-cutlass-dsl"),
)
THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM")


def machine(device: torch.device) -> dict[str, Any]:
    settings = {name: os.environ[name] for name in THREAD_SETTINGS if name in os.environ}
    return {
        "gpu": gpu_facts(device),
        "cpu": {"name": _cpu_name(), "cores": usable_cores()},
        "threads": {"torch": torch.get_num_threads(), **settings},
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe(facts: dict[str, Any]) -> str:
    """The hardware in a few words, from `machine` or a manifest."""
    cpu = f"{facts['cpu']['name']}, {facts['cpu']['cores']} cores"
    return f"{facts['gpu']['name']}; {cpu}" if facts["gpu"] else f"CPU only: {cpu}"


def card(facts: dict[str, Any]) -> str:
    """What a verdict ran on, in short."""
    return re.sub(r"^NVIDIA | \d+GB HBM\w*", "", facts["gpu"]["name"]) if facts["gpu"] else "a CPU"


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: found for name in PACKAGES if (found := version(name))}


def commit(root: Path) -> str | None:
    """HEAD if this code is `root`'s, marked "-dirty" if src/ differs. Else KERNELPROOF_COMMIT, or what pip cloned."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True, stderr=subprocess.DEVNULL).strip()

    # Otherwise git would answer for an enclosing repository, or for the one that an installed package is run in.
    if (root / ".git").exists() and Path(__file__).resolve().is_relative_to(root.resolve() / "src"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "--", "src") else "")
    return os.environ.get("KERNELPROOF_COMMIT") or _installed_commit()


def source_hash() -> str:
    """SHA-256 of the package as installed, kernels included."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh", ".txt", ".toml") and not path.is_relative_to(package / "bundle"):
            digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def portable(value: Any, name: str = "") -> Any:
    """Parameters, or the one so named, as the manifest keeps them: plain JSON, with a path cut to its last part."""
    if isinstance(value, list | tuple | range):
        return [portable(item, name) for item in value]
    if isinstance(value, dict):
        return {str(key): portable(item, str(key)) for key, item in value.items()}
    if isinstance(value, Path) or is_path(name, value):
        return Path(value).name or str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _installed_commit() -> str | None:
    for package in metadata.distributions(name="kernelproof", path=[str(Path(__file__).parents[3])]):
        return json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, name = line.partition(":")
            if key.strip() == "model name" and name.strip() not in ("", "unknown"):
                return " ".join(name.replace("(R)", "").replace("(TM)", "").split())
    return f"{platform.machine()} CPU"
