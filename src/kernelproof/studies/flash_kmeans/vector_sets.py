"""The data on which exactness is checked: Gaussian, scikit-learn's images, GPT-2's embeddings and a user's files."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from sklearn.datasets import load_digits, load_sample_image

from kernelproof.kmeans.inputs.points import MAX_DIMENSIONS
from kernelproof.lab import Run, Suite, Workload, load_vectors
from kernelproof.lab.bench.suite import INPUTS
from kernelproof.lab.datasets import GPT2_ON_HUB, fetch_from_hub
from kernelproof.lab.vectors import Paths, vector_files
from kernelproof.studies.flash_kmeans import reference, workloads
from kernelproof.studies.flash_kmeans.workloads import KI, Case, Shape

PAPERS_DATA = f"{workloads.GAUSSIAN}, fp16"
GPT2 = "GPT-2's embeddings"
POINTS_PER_CLUSTER = 32
CHECKPOINTS = (1, 2, 4, 8)  # the iterations after which a trajectory is checked
EMBEDDING_ROWS = 8 * KI  # they are six times as wide as the other sets, and float64 is slow
_WEIGHTS, _EMBEDDINGS = "model.safetensors", ("wte.weight", "transformer.wte.weight")


@dataclass(frozen=True)
class VectorSet(Workload):
    """It holds its data, which may be a user's."""

    name: str
    x: torch.Tensor = field(compare=False)  # [1, N, d]
    start: torch.Tensor = field(compare=False)  # [1, K, d]: different rows of x
    purpose: str = ""  # as in `Case`

    def __str__(self) -> str:
        return f"{self.purpose} {self.name}".strip()

    def columns(self) -> dict[str, Any]:
        return {"case": self.name, "n": self.x.shape[1], "k": self.start.shape[1], "d": self.x.shape[2]}

    @cached_property
    def path(self) -> list[torch.Tensor]:
        """The reference's centres after each iteration."""
        return reference.lloyd(self.x[0], self.start[0], max(CHECKPOINTS))


def load(suite: Suite, vectors: Paths, model: str, rows: int | None = None) -> list[VectorSet]:
    """At most `rows` rows of each set. Real vectors are taken in fp32, and in fp16 too if they are bytes or fp16."""
    run = suite.run
    (rows,) = workloads.counts("rows", rows) or [run.pick(cpu=KI, quick=16 * KI, full=64 * KI)]
    if rows < 3:
        raise ValueError(f"rows: expected at least 3, got {rows}")
    most_clusters = 1024 if run.on_gpu else 64
    shape = Shape(rows, _clusters(rows, most_clusters), 128)
    cases = [Case(shape), Case(shape, "fp32"), Case(shape, "fp32", workloads.OFFSET)]
    sets = [VectorSet(f"{c.data}, {c.dtype}", *c.generate(run.device, run.seed)) for c in cases]

    real = {"handwritten digits": load_digits().data[:rows]}
    if not run.on_gpu or run.profile == "full":  # on a GPU, each new shape costs the peers a compilation
        pixels = photo().reshape(-1, 3)
        real["a photo's pixels"] = pixels[:: max(1, len(pixels) // rows)][:rows].astype(np.float32)
        embeddings = token_embeddings(run, "model", model, min(rows, EMBEDDING_ROWS), "they are left out")
        if embeddings is None:
            suite.leave_out(INPUTS, GPT2, f"found no {_WEIGHTS} on the hub or in its cache")
        else:
            real[GPT2] = embeddings
    real |= {file.name: load_vectors(file, rows) for file in vector_files(vectors)}

    for name, array in real.items():
        run.record_data(name, array)
        x = torch.from_numpy(array.astype(np.float32)).to(run.device)
        start = _different_rows(name, x, _clusters(len(x), most_clusters), run.seed)
        sets.append(VectorSet(f"{name}, fp32", x[None], start[None]))
        if array.dtype.itemsize == 1 or array.dtype == np.float16:  # fp16 holds these exactly
            sets.append(VectorSet(f"{name}, fp16", x[None].half(), start[None].half()))
    return sets


def photo() -> NDArray[np.uint8]:
    """Every third pixel of every third line, which is enough to look at and keeps the results small."""
    return load_sample_image("china.jpg")[::3, ::3]


def token_embeddings(run: Run, parameter: str, model: str, rows: int, otherwise: str) -> NDArray[Any] | None:
    """The first rows. If the default model cannot be fetched: None, with `otherwise` on record. Any other must load."""
    folder = Path(model).expanduser()
    file = folder / _WEIGHTS if folder.is_dir() else fetch_from_hub(model, _WEIGHTS)
    if file is None and model == GPT2_ON_HUB and not run.was_given(parameter):
        run.fall_back(parameter, f"{GPT2} could not be fetched from the hub, so {otherwise}", (model, _WEIGHTS))
        return None
    if file is None or not Path(file).is_file():
        raise ValueError(f"{parameter}: {model} is no folder with a {_WEIGHTS}, and the hub gave none for that name")
    run.fall_back(parameter, "")
    with safe_open(file, framework="pt") as weights:
        for name in set(_EMBEDDINGS).intersection(weights.keys()):
            return weights.get_tensor(name)[:rows].float().numpy()
    raise ValueError(f"{parameter}: the {_WEIGHTS} of {model} has no {_EMBEDDINGS[0]}, so it is not a GPT-2")


def _clusters(rows: int, most: int) -> int:
    return max(2, min(most, rows // POINTS_PER_CLUSTER))


def _different_rows(name: str, x: torch.Tensor, k: int, seed: int) -> torch.Tensor:
    """Equal starts would leave a cluster empty at once."""
    if x.shape[1] > MAX_DIMENSIONS:
        raise ValueError(f"vectors: {name} has {x.shape[1]:,} dimensions, and the limit is {MAX_DIMENSIONS:,}")
    if not x.isfinite().all():
        raise ValueError(f"vectors: {name} has values beyond the range of fp32")
    _, firsts = np.unique(x.cpu().numpy(), axis=0, return_index=True)
    if len(firsts) < 2 or len(x) <= k:
        raise ValueError(f"vectors: {name} needs at least three rows, and two that differ in fp32")
    return x[torch.from_numpy(np.random.default_rng(seed).permutation(firsts)[:k]).to(x.device)]
